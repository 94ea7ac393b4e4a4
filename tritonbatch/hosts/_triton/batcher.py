"""`tb.Batcher`: batching for a `model.py` that keeps its own class."""

import contextlib
import gc
import json
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..._errors import ConfigError
from ..._run.hooks import Hooks
from ..._run.inline import run_inline
from ..._run.job import Job, Link
from ..._run.preemptive import Preemptive
from ..._run.runner import Runner
from ..._run.stats import Stats
from ..._spec.config import ModelConfig
from ..._spec.declarations import Input, Output
from ..._spec.options import Options
from ..._tensors.batch import Batch
from ..._tensors.device import check_device
from .heap import keep_freed_memory
from .metrics import Metrics
from .wire import ServerLog, Wire


def instance_device(args: Mapping[str, str]) -> torch.device:
    """The device that the instance group gives this instance, made the current one."""
    if args.get("model_instance_kind") != "GPU":
        return torch.device("cpu")
    device = check_device(f"cuda:{args['model_instance_device_id']}")
    torch.cuda.set_device(device)
    return device


class Batcher:
    """Build it in `initialize`, return its `execute` from yours, and `close` it in `finalize`.

    Args:
        args: What Triton passed to `initialize`.
        predict: A function of one batch that returns a mapping of outputs.
        inputs: `tb.Input` by name.
        outputs: `tb.Output` by name.
        options: `tb.Options`.
        device: Overrides the instance group's device, as `KIND_MODEL` needs.
        check: As `tb.Model.check`.
        preprocess: As `tb.Model.preprocess`.
        postprocess: As `tb.Model.postprocess`.

    Attributes:
        device: Where the batches arrive.
    """

    def __init__(
        self,
        args: Mapping[str, str],
        predict: Callable[[Batch], Any],
        inputs: Mapping[str, Input] | None = None,
        outputs: Mapping[str, Output] | None = None,
        options: Options | None = None,
        *,
        device: str | torch.device | None = None,
        check: Callable[[Batch], Any] | None = None,
        preprocess: Callable[[Batch], Mapping[str, Any]] | None = None,
        postprocess: Callable[[Any, Batch], Any] | None = None,
    ) -> None:
        if not callable(predict):
            raise ConfigError(f"predict is {predict!r}, expected a function of one batch")
        hooks = Hooks(predict=predict, check=check, preprocess=preprocess, postprocess=postprocess)
        self._start(args, hooks, inputs, outputs, options, device)

    def _start(
        self,
        args: Mapping[str, str],
        hooks: Hooks,
        inputs: Mapping[str, Input] | None,
        outputs: Mapping[str, Output] | None,
        options: Options | None,
        device: str | torch.device | None,
    ) -> None:
        """The whole of construction. `tb.Model` enters here, as a script has further hooks."""
        config = ModelConfig.read(json.loads(args["model_config"]))
        if not config.inputs or not config.outputs:
            raise ConfigError(
                "the config must list the model's inputs and outputs. Add lines such as: "
                'input { name: "x" data_type: TYPE_FP32 dims: [4] }'
            )
        self._log = log = ServerLog(config.name)
        device = instance_device(args) if device is None else device
        self._runner = runner = Runner(config, hooks, inputs, outputs, options, device, log)
        self.device = runner.device.torch
        if self.device.type == "cpu":
            keep_freed_memory()
        self._wire = wire = Wire(config, self.device, log)
        self._link = Link(
            self._send if wire.can_send else None,
            wire.is_cancelled if wire.can_cancel else None,
            copies=True,
        )
        self._decoupled = config.decoupled
        self._reads_parameters = bool(
            config.levels or runner.options.group_by or hooks.check or hooks.read or hooks.write
        )
        self._preemptive = None
        if runner.options.scheduler == "preemptive":
            if not wire.can_send:
                raise ConfigError(
                    'scheduler="preemptive" needs Triton 24.06 or later, or the line: '
                    "model_transaction_policy { decoupled: true }"
                )
            self._preemptive = Preemptive(runner, self._send, self._link.is_cancelled)
        self._metrics = None
        if runner.options.metrics:
            self._metrics = Metrics(runner.stats, config.name, args.get("model_version", ""), log)
        for _, advice in config.batching_advice():
            log.warning(advice)
        log.info(f"batches run {runner.device.description}")

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Answers every request exactly once. It never raises: that would send a traceback to
        every client, or crash the server if a response had gone out already."""
        started = time.perf_counter()
        jobs = self._wire.read(requests, self._reads_parameters, self._preemptive is not None)
        seconds = self._runner.stats.stage_seconds
        seconds["read"] += time.perf_counter() - started
        try:
            if self._preemptive:
                self._preemptive.submit(jobs)
                return None
            run_inline(self._runner, jobs, self._link)
        except BaseException:
            with contextlib.suppress(Exception):
                self._log.error(f"a bug in tritonbatch\n{traceback.format_exc()}")
            for job in jobs:
                job.fail("INTERNAL", "a bug in tritonbatch; see the server's log")
        started = time.perf_counter()
        responses = self._respond(jobs)
        seconds["respond"] += time.perf_counter() - started
        return responses

    def _respond(self, jobs: list[Job]) -> list[Any] | None:
        # The server misreads a list that has None ahead of a response with GPU tensors.
        gaps = self._runner.options.keep_on_device and any(job.handle is None for job in jobs)
        if self._decoupled or self._preemptive or gaps:
            for job in jobs:
                self._send(job)
            return None
        for job in jobs:
            if job.error:
                self._count(job)
        response = self._wire.response
        return [None if job.handle is None else response(job) for job in jobs]

    def _send(self, job: Job) -> None:
        self._count(job)
        self._wire.send(job)

    def _count(self, job: Job) -> None:
        if job.error and job.handle is not None:
            self._runner.stats.refusals[job.error.code] += 1

    @contextlib.contextmanager
    def _in_one_call(
        self, inputs: Mapping[str, Input], watch: Callable[[Batch], None]
    ) -> Iterator[Stats]:
        """For the test kit: pads all it can into one call, with some declarations replaced."""
        kept = self._runner, self._preemptive
        self._runner, self._preemptive = self._runner.in_one_call(inputs, watch), None
        try:
            yield self._runner.stats
        finally:
            self._runner, self._preemptive = kept

    def is_ready(self) -> bool:
        """False once the CUDA context is dead. Triton 26.03 and later ask a model's `is_ready`."""
        return not self._runner.isolator.dead

    def close(self) -> None:
        """Answers the requests that are still held, and stops the background threads."""
        if self._preemptive:
            self._preemptive.close()
        if self._metrics:
            self._metrics.close()
        gc.collect()  # a request that is freed after the stub's shared memory crashes the stub
