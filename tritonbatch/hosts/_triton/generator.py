"""`tb.Generator`: a model that generates text with a Hugging Face network."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from ... import decode
from ..._engine.definition import Definition
from ..._errors import ConfigError, RequestError
from ..._generation.cache_plan import CachePlan
from ..._generation.paged import PagedCache
from ..._generation.prompts import JobMaker, plain
from ..._generation.rows import Row
from ..._generation.runner import Runner
from ..._generation.self_check import plan_cache
from ..._generation.settings import NAMES, Settings, parse_json
from ..._generation.speech import SpeechRow
from ..._generation.store import KeyValueStore
from ..._log import log
from ..._networks.copies import trial
from ..._networks.modes import switched_on
from ..._networks.native.releasing import release_weights
from ..._networks.optimize.optimized import optimized
from ..._networks.unpad.unpadded import wrapped_network
from ..._spec.config import LEVEL_PARAMETER, ModelConfig
from ..._spec.declarations import Input
from ..._spec.dtypes import BYTES
from ..._spec.options import with_parameters
from ..._spec.signature import cache_refusal
from ..._tensors.batch import Batch
from ..._tensors.split import check_mapping
from .heap import return_free_memory
from .model import Model

# The tensors of Triton's vLLM backend, and `messages`.
_TEXTS = ("text_input", "messages", "sampling_parameters")
_SWITCHES = (
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
    "return_logprobs",
    "return_cumulative_logprob",
)
_OUTPUTS = {
    "text_output": ("TYPE_STRING", -1),
    "finish_reason": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "tool_calls": ("TYPE_STRING", -1),
}
_CHOICE_OUTPUTS = {name for name, (_, size) in _OUTPUTS.items() if size == -1}
_NEEDED_OUTPUTS = {"logprobs": "logprobs", "tools": "tool_calls", "return_timestamps": "segments"}
# The rows of a `fan_out` keep these inputs, unless it gives them values of their own.
_INHERITED = {*NAMES, "embedding_request", "sampling_parameters", "exclude_input_in_output"}
_INHERITED |= {"return_logprobs", "return_cumulative_logprob"}
_SPEECH_INPUTS = ("language", "task", "prompt", "return_timestamps")
# That backend's config also lists the last two. A request that sets one of them is refused.
_BLANK_BY_DEFAULT = (*_TEXTS, *_SWITCHES, *_SPEECH_INPUTS, "image", "embedding_request")
_ROWS_ON_A_GPU = 256  # Up to here, more rows hardly make a step longer.


class Generator(Model):
    """Subclass it as `TritonPythonModel`, and set `self.net` and `self.tokenizer` in `load`.

    Attributes:
        net: An unmodified Hugging Face decoder or encoder-decoder, on `self.device`.
        tokenizer: Its tokenizer, or for sound and images its processor.
        system_prompt: The system message of each chat that has none.
        public_prefixes: Texts of your own that prompts start with. All clients share the cache of
            these, of the system prompt and of the chat template's opening.
    """

    net: Any
    tokenizer: Any
    system_prompt: str | None = None
    public_prefixes: Sequence[str] = ()

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        """A config that lists no inputs gets the tensors of Triton's vLLM backend."""
        if not config.as_dict()["input"]:
            for name in (*_TEXTS, *_SWITCHES):
                kind = "TYPE_STRING" if name in _TEXTS else "TYPE_BOOL"
                config.add_input({"name": name, "data_type": kind, "dims": [1], "optional": True})
            for name, (kind, size) in _OUTPUTS.items():
                config.add_output({"name": name, "data_type": kind, "dims": [size]})
            config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: Mapping[str, str]) -> None:
        with switched_on("stepping"):
            super().initialize(args)

    def predict(self, batch: Batch) -> Any:
        """Takes one step for each row. It is supplied, and is not meant to be overridden."""
        outputs = self._runner.step(batch["row"].ravel().tolist())
        done = outputs.pop("done")
        if self._postprocess:
            outputs = dict(check_mapping(self._postprocess(outputs, batch), []))
        return {**outputs, "done": done}

    def _definition(self, config: ModelConfig) -> Definition:
        processor = getattr(self, "processor", None) or getattr(self, "tokenizer", None)
        if not hasattr(getattr(self, "net", None), "generate") or processor is None:
            raise ConfigError(
                "a tb.Generator needs a network that can generate, and its tokenizer. In load, "
                "write: self.net = AutoModelForCausalLM.from_pretrained(NAME).to(self.device), "
                "and: self.tokenizer = AutoTokenizer.from_pretrained(NAME)"
            )
        if config.sequences or self.state:
            raise ConfigError(
                "a tb.Generator keeps its own state. Remove state and sequence_batching"
            )
        if config.response_cache:
            raise ConfigError(cache_refusal("tb.Generator"))
        definition = super()._definition(config)
        options = dataclasses.replace(
            self.options,
            until="done",
            max_steps=2**62,
            allowed_rows=(),
            allowed_lengths=(),
            join=None if config.max_batch_size else self.options.join or "stack",
        )
        if self.net.device.type == "cuda" and not config.max_batch_size:
            options = dataclasses.replace(options, max_rows=options.max_rows or _ROWS_ON_A_GPU)
        self._config, self._options = config, with_parameters(options, config.parameters)
        self._prepare_network()
        # An adapter of PEFT lies within the layers of its base, which takes the steps.
        base = self.net.get_base_model() if hasattr(self.net, "get_base_model") else self.net
        if isinstance(self.public_prefixes, str) or not isinstance(self.system_prompt, str | None):
            raise ConfigError("expected a text as system_prompt, and a list as public_prefixes")
        self._jobs = JobMaker(base, processor, self.system_prompt, self.public_prefixes)
        plan, cache = self._plan_cache(config)
        self._jobs.fits = lambda job, new_tokens: plan.most_bytes(job, new_tokens) <= plan.budget
        self._runner = Runner(base, plan, cache)
        return_free_memory()
        hooks = definition.hooks
        self._preprocess, self._postprocess = hooks.preprocess, hooks.postprocess
        self._shapes_replies = bool(hooks.postprocess or hooks.fan_out or hooks.fan_in)
        # Only Whisper has this setting, and other models often call their own input so.
        own_names = set() if self._jobs.is_speech else {"prompt"}
        self._setting_names, inherited = NAMES - own_names, _INHERITED - own_names
        fan_out = hooks.fan_out and functools.partial(_with_settings, hooks.fan_out, inherited)
        return dataclasses.replace(
            definition,
            hooks=dataclasses.replace(
                hooks, fan_out=fan_out, preprocess=self._make_rows, postprocess=None
            ),
            inputs={**self._standard_inputs(config, processor), **self.inputs},
            options=options,
            make_store=functools.partial(KeyValueStore, plan, cache),
        )

    def _prepare_network(self) -> None:
        self.net.eval()
        if self.net.device.type == "cpu" and self.net.dtype.itemsize == 2:
            self.net.float()  # Its packed weights stay as small, and the native steps need FP32.
        self.net = optimized(self.net) if wrapped_network(self.net) is None else self.net
        release_weights(self.net)

    def _plan_cache(self, config: ModelConfig) -> tuple[CachePlan, PagedCache | None]:
        options, device = self._options, self.net.device
        plan, problem = plan_cache(self.net, self._jobs, options.state_budget)
        rows = options.max_rows or config.max_batch_size
        if device.type == "cuda" and not options.max_state_bytes:
            groups = json.loads(self.args["model_config"]).get("instance_group") or [{}]
            instances = max(int(each.get("count", 1)) for each in groups)
            plan.budget = plan.share_of_gpu(device, rows, self._jobs.context, max(instances, 1))
        cache, name = plan.new_cache(), f"tb.Generator: {type(self.net).__name__}"
        if not (network := plan.network):
            log.info(f"{name} steps each row by itself, with its own cache, because {problem}")
            return plan, None
        if cache and device.type == "cuda":
            with trial(self.net):
                network.record_graphs(cache, rows)
        how = "steps as CUDA graphs" if device.type == "cuda" else "native steps"
        if network.reason_for_python:
            how = f"steps in Python, because {network.reason_for_python}"
        size = (
            f"{plan.budget >> 20} MiB of cache, at {network.token_shape.bytes} bytes for each token"
        )
        log.info(f"{name} has {size}, and takes {how}")
        return plan, cache

    def _standard_inputs(self, config: ModelConfig, processor: Any) -> dict[str, Input]:
        inputs = {}
        for name, tensor in config.inputs.items():
            if name == "audio" and hasattr(processor, "feature_extractor"):
                inputs[name] = Input(
                    decode=decode.audio(rate=processor.feature_extractor.sampling_rate)
                )
            elif name == "image" and self.net.main_input_name == "pixel_values":
                inputs[name] = Input(decode=decode.image())
            elif tensor.optional and name in _BLANK_BY_DEFAULT:
                blank = "" if tensor.dtype is BYTES else False
                inputs[name] = Input(default=[blank] if -1 in tensor.dims else blank)
        return inputs

    def _make_rows(self, rows: Batch) -> Mapping[str, Any]:
        """Follows the author's own `preprocess`, whose values win over the client's."""
        made = self._preprocess(rows) if self._preprocess else {}
        used_up = "text_input" if "messages" in made else None
        columns = {**{k: column for k, column in rows.items() if k != used_up}, **made}
        sent_names = self._config.inputs.keys() - made.keys()
        generating = []
        for values, parameters in zip(
            zip(*columns.values(), strict=True), rows.row_parameters, strict=True
        ):
            row = dict(zip(columns, values, strict=True))
            settings = self._settings(row, parameters, sent_names)
            self._require_outputs(settings)
            job = self._jobs.make(row, settings)
            job = dataclasses.replace(job, streams=job.streams and self._config.decoupled)
            is_whisper = self._jobs.is_speech and hasattr(job.config, "no_timestamps_token_id")
            kind = SpeechRow if is_whisper else Row
            generating.append(kind(job, self._jobs.net, self._jobs.tokenizer))
        return {"row": generating}

    def _require_outputs(self, settings: Settings) -> None:
        """Refuses a setting whose result could not reach the client."""
        outputs = self._config.outputs
        for setting, name in _NEEDED_OUTPUTS.items():
            is_used = (value := getattr(settings, setting)) or type(value) is int
            if is_used and name not in outputs:
                problem = f"but the model's config has no output '{name}' for its result"
                raise RequestError(f"got the setting '{setting}', {problem}")
        has_room = all(outputs[name].dims == (-1,) for name in outputs.keys() & _CHOICE_OUTPUTS)
        is_plain = not (self._shapes_replies or self._jobs.is_speech)
        if settings.n > 1 and not (has_room and is_plain):
            raise RequestError(
                f"setting 'n' is {settings.n}, expected 1, since this model gives one text"
            )

    def _settings(
        self, row: Mapping[str, Any], parameters: Mapping[str, Any], sent_names: Set[str]
    ) -> Settings:
        """Reads them from `sampling_parameters`, from inputs with their names, and from the
        request's parameters."""
        text = plain("sampling_parameters", row.get("sampling_parameters"))
        listed = parse_json("sampling_parameters", text, dict) if text else {}
        # Only where parameters take the place of that input is an unknown one a misspelt setting.
        are_all_settings = not text and "sampling_parameters" in self._config.inputs
        ours = (LEVEL_PARAMETER, "priority", *self._options.group_by)
        parameters = {
            name: value
            for name, value in parameters.items()
            if name in self._setting_names or (are_all_settings and name not in ours)
        }
        named = self._setting_names & row.keys()
        inputs = {k: value for k in named if (value := plain(k, row[k])) != ""}
        if inputs.get("return_timestamps") is False:  # So it is in a request that leaves it out.
            del inputs["return_timestamps"]
        fixed = {name: inputs.pop(name) for name in inputs.keys() - sent_names}
        for name in inputs.keys() & {*listed, *parameters} & self.inputs.keys():
            if np.array_equal(inputs[name], self.inputs[name].default):
                del inputs[name]  # The client has not sent this input.
        if "sampling_parameters" not in sent_names:
            fixed, listed = listed | fixed, {}
        return Settings.read(listed, parameters, inputs, fixed=fixed)


def _with_settings(fan_out: Callable[[Batch], Any], inherited: Set[str], row: Batch) -> Any:
    made = fan_out(row)
    first = next(iter(made.values()), None) if isinstance(made, Mapping) else None
    if not isinstance(first, Sized):
        return made  # The engine says what is wrong with it.
    return {**{name: [row[name]] * len(first) for name in inherited & row.keys()}, **made}
