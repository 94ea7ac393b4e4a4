"""One model instance inside Triton: the engine, its driver, the wire and the metrics."""

import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import _strategy
from ..._engine.definition import Definition
from ..._engine.inline import Inline
from ..._engine.preemptive import Preemptive
from ..._engine.records import Reply
from ..._errors import ConfigError
from ..._schedule.records import Request
from ..._spec.config import ModelConfig
from ..._spec.options import Options, with_parameters
from ..._tensors.arrays import torch_module
from ..._tensors.threads import are_threads_stated, limit_threads, with_default_threads
from .._engines import build_engine, has_steps
from .._warm_up import compiled_parts, needs_main_thread, require_a_living_device, warm_up
from .heap import collect_requests, exempt_loaded_objects, keep_freed_memory
from .metrics import Metrics
from .rehearsal import rehearse_warm_up
from .sharing import guard_against_removal, instances_on_cpu, join_server
from .wire import ServerLog, Wire

_REMOVAL_ADVICE = (
    "this server could remove one of the model's instances without waiting for its requests, so "
    "each finishes a list before it takes the next. That is slower, above all for streams. If you "
    'never lower the instance count of a running model, set the option scheduler="preemptive"'
)


def instance_config(args: Mapping[str, str]) -> ModelConfig:
    config = ModelConfig.read(json.loads(args["model_config"]))
    if not config.inputs:
        raise ConfigError(
            "the config must list the model's inputs. Add lines such as: "
            'input { name: "x" data_type: TYPE_FP32 dims: [4] }'
        )
    return config


def instance_options(args: Mapping[str, str], declared: Any) -> Options:
    """The options as far as they are known before `load`, with the default number of threads."""
    config = json.loads(args["model_config"])
    options = declared if isinstance(declared, Options) else Options()
    options = with_parameters(options, ModelConfig.read(config).parameters)
    return with_default_threads(options, instances_on_cpu(config))


def instance_device(args: Mapping[str, str], options: Any) -> Any:
    """The device that the instance group gives this instance, made the current one.

    For a model of NumPy arrays it is only a name, since torch must not be imported.
    """
    on_gpu = args.get("model_instance_kind") == "GPU"
    name = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
    if instance_options(args, options).arrays == "numpy":
        return name
    return torch_module().activate(torch_module().check_device(name))


class Instance:
    def __init__(
        self, definition: Definition, args: Mapping[str, str], scheduler: str | None = None
    ) -> None:
        """`scheduler` overrides the one that the model asks for or implies."""
        self.definition, self.args = definition, args
        config, version = definition.config, args.get("model_version", "")
        _strategy.max_list_elements(config.parameters)
        # Where the strategy is looked for, and the config in the form that it is judged by.
        self._place = (
            Path(args.get("model_repository", ""), version),
            json.loads(args["model_config"]),
            _strategy.running_backend(),
        )
        log = ServerLog(config.name)
        self._wire = wire = Wire(
            config, log, _strategy.is_active(*self._place), has_steps(definition)
        )
        self.engine = engine = build_engine(definition, wire.capabilities(), log)
        options = engine.signature.options
        self._inline, self._preemptive = Inline(engine), None
        self._may_hold_requests: bool | None = None  # It is settled once there is a sibling.
        self._has_warned = False
        if (scheduler or self._scheduler()) == "preemptive":
            self._require_threads()
            self._preemptive = Preemptive(engine)
        driver = self._preemptive or self._inline
        self._metrics = Metrics(engine, version, driver.count_waiting) if options.metrics else None

    def _scheduler(self) -> str:
        engine, config = self.engine, self.definition.config
        options, can_hold = engine.signature.options, engine.host.send and not config.sequences
        # Triton hands over the requests of a model without batching one at a time, and new rows
        # can join running ones only if `execute` returns before those are finished.
        if options.join or (options.until and can_hold):
            return "preemptive"
        if options.scheduler:
            return options.scheduler
        # Requests that the model holds are in no queue of Triton's, so its limits would not apply.
        has_urgency = can_hold and config.levels > 1 and not config.limits_queue
        is_possible = has_urgency and not needs_main_thread(engine, self.definition.hooks)
        return "preemptive" if is_possible else "inline"

    def _require_threads(self) -> None:
        if not self.engine.host.send:
            raise ConfigError(
                'scheduler="preemptive" and join= need Triton 24.06 or later, or the line: '
                "model_transaction_policy { decoupled: true }"
            )
        if needs_main_thread(self.engine, self.definition.hooks):
            raise ConfigError(
                'before torch 2.13, CUDA graphs (mode="reduce-overhead" or "max-autotune") fail on '
                "the preemptive scheduler's threads. Upgrade torch, compile in the default mode, "
                "or use tb.optimized(net, compile=True)"
            )

    def finish_loading(self) -> None:
        """Warms up, tunes the process, and logs where batches run and what would defeat them."""
        engine, hooks = self.engine, self.definition.hooks
        options = engine.signature.options
        limit_threads(instance_options(self.args, options))
        try:
            warm_up(engine, hooks)
            rehearse_warm_up(self._place[1], self._place[0].parent, engine)
            require_a_living_device(engine)
        except ConfigError:
            self.stop()
            raise
        engine.neighbours = join_server(engine, self.args)
        # Compiled code holds only for the number of threads with which it was made.
        is_free = not (are_threads_stated(options) or engine.device.is_asynchronous)
        engine.shares_threads = is_free and options.arrays == "torch" and not compiled_parts(hooks)
        self._may_hold()
        exempt_loaded_objects()
        if not self.engine.device.is_asynchronous:
            keep_freed_memory()
        advice = [text for _, text in self.definition.config.batching_advice()]
        if advice and not (self._place[0].parent / "config.pbtxt").exists():
            advice = [
                f"{text} (auto_complete_config cannot set all of that, so write a config.pbtxt)"
                for text in advice
            ]
        advice += self.engine.signature.advice()
        advice += filter(None, [_strategy.absence_advice(*self._place)])
        advice += filter(None, [_strategy.budget_advice(self._place[1])])
        for text in advice:
            self.engine.log.warning(text)
        self.engine.log.info(f"batches run {self.engine.device.description}")

    def _may_hold(self) -> bool:
        """Whether requests may stay after `execute`. Triton never removes a model's only instance
        without waiting for them."""
        neighbours = self.engine.neighbours
        if not (self._preemptive and neighbours and neighbours.has_company):
            return True
        if self._may_hold_requests is not True and not neighbours.has_sibling():
            return True
        if self._may_hold_requests is None:
            is_stated = self.engine.signature.options.scheduler == "preemptive"
            self._may_hold_requests = guard_against_removal(self._place[0]) or is_stated
        return self._may_hold_requests

    def may_use_a_gpu(self) -> bool:
        torch = sys.modules.get("torch")
        return (
            self.args.get("model_instance_kind") != "CPU"
            or self.engine.device.is_asynchronous
            or bool(torch and torch.cuda.is_initialized())
        )

    def execute(self, handles: list[Any]) -> list[Any] | None:
        """Never raises, because that would send a traceback to every client, or crash the server
        if a response had gone out already."""
        engine, seconds = self.engine, self.engine.stats.stage_seconds
        started = time.perf_counter()
        outlive = self._preemptive is not None
        requests = self._wire.read(handles, engine.device, outlive)
        seconds["read"] += time.perf_counter() - started
        if self._preemptive:
            self._preemptive.submit(requests)
            if not self._may_hold():
                if not self._has_warned:
                    self._has_warned = True
                    engine.log.warning(_REMOVAL_ADVICE)
                self._preemptive.wait_until_empty()
            return None
        unsent = self._inline.answer(requests)
        self._wire.release_inputs(engine.device)
        started = time.perf_counter()
        responses = self._respond(requests, unsent)
        seconds["respond"] += time.perf_counter() - started
        return responses

    def _respond(self, requests: list[Request], unsent: dict[Request, Reply]) -> list[Any] | None:
        # The server misreads a list that has None ahead of a response with GPU tensors.
        gaps = self.engine.signature.options.keep_on_device and len(unsent) < len(requests)
        if self.definition.config.decoupled or gaps:
            for request, reply in unsent.items():
                self._wire.send(request, reply, True)
            return None
        build = self._wire.response
        return [build(unsent[request]) if request in unsent else None for request in requests]

    def close(self) -> None:
        with self._wire.finalizing():
            self.stop()
        collect_requests()

    def stop(self) -> None:
        """Answers the requests that are still held, and ends the threads."""
        if self._preemptive:
            self._preemptive.close()
        if self.engine.steps:
            self.engine.steps.close()
        if self._metrics:
            self._metrics.close()
        if neighbours := self.engine.neighbours:
            self.engine.neighbours = None
            neighbours.close()
