"""Makes a job of each row: its tokens, its encoder's input and its settings, all checked."""

import bisect
import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._errors import ConfigError, RequestError
from .._networks.tables import Tables
from .._tensors.arrays import is_array
from .chats import ChatTemplate
from .grammars import Grammars, Matcher, requested_grammar
from .languages import set_target_language, speech_prompt
from .settings import NAMES, Settings
from .tools import Tools

# Each is sent if the input `return_<name>` is true. With no such input, the first ones always are.
_USUAL_OUTPUTS = ("finish_reason", "num_input_tokens", "num_output_tokens")
_COSTLY_OUTPUTS = ("logprobs", "cumulative_logprob")
_SPEECH_LIMITS = ("no_speech_threshold", "compression_ratio_threshold")
_SPEECH_SETTINGS = ("task", "prompt", "return_timestamps", *_SPEECH_LIMITS)
_SILENCE = 3e-4  # No sample of a silent recording is louder than this, which is -70 dB.
# These searches are no part of transformers itself, which would fetch code from the hub for them.
_REMOTE_SEARCHES = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints")
_MOST_BYTES_PER_TOKEN = 64  # A longer text is refused before it is tokenized.
_UNSTATED_CONTEXT = 1024
_OPEN_ENDED_TOKENS = 2048  # As in vLLM, for a network whose context has no end.
_ENDLESS = 1 << 20


@dataclass(frozen=True, eq=False)
class Job:
    """
    Attributes:
        prompt: The decoder's first tokens. For speech, they may hold `UNKNOWN_LANGUAGE`.
        source: The encoder's input, with a row axis, if the network has an encoder.
        echo: The text with which a whole reply starts.
        unwanted: The outputs that the client has not switched on.
        public_tokens: So many of the first tokens are the author's own text.
        seconds: The length of a recording.
        is_silent: Whether that recording is too quiet to hold any speech.
        rivals: So many of the best tokens get log probabilities. With None, no token does.
        call_opening: What the model writes before it calls one of the `tools`.
    """

    prompt: list[int]
    source: torch.Tensor | None
    settings: Settings
    max_tokens: int
    config: Any  # The generation config, with the settings applied.
    stop_ids: frozenset[int]
    streams: bool = False
    echo: str = ""
    unwanted: tuple[str, ...] = ()
    public_tokens: int = 0
    seconds: float = math.inf
    is_silent: bool = False
    rivals: int | None = None
    grammar: Future[Matcher] | None = None
    tools: Tools | None = None
    call_opening: str | None = ""

    @property
    def searches(self) -> bool:
        return bool((self.config.num_beams or 1) > 1)

    @property
    def beams(self) -> int:
        return int(self.config.num_beams or 1) * self.settings.n

    @property
    def input_tokens(self) -> int:
        return len(self.prompt) if self.source is None else self.source.shape[-1]


class JobMaker:
    """A default comes from the network's own files, and else from what vLLM does.

    Args:
        system_prompt: The system message of each chat that has none.
        public_prefixes: Further texts of the author's that prompts may start with.

    Attributes:
        fits: Tells whether the cache could hold a job with so many new tokens.
    """

    def __init__(
        self,
        net: Any,
        processor: Any,
        system_prompt: str | None = None,
        public_prefixes: Sequence[str] = (),
    ) -> None:
        self.net, self._processor = net, processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.config = config = net._prepare_generation_config(None)[0]
        config.top_k = net.generation_config.top_k or 0  # transformers would keep only the best 50.
        for name in filter(lambda name: getattr(config, name, None), _REMOTE_SEARCHES):
            raise ConfigError(f"the generation config has {name}, which is not supported. Unset it")
        self.has_encoder = bool(net.config.is_encoder_decoder)
        self.is_speech = hasattr(net, "_retrieve_init_tokens")
        decoder = net.config.get_text_config(decoder=True)
        stated = (
            getattr(decoder, name, None) or 0
            for name in ("max_target_positions", "max_position_embeddings")
        )
        unstated = _UNSTATED_CONTEXT if self.has_encoder else _ENDLESS
        self.context: int = next((each for each in stated if each > 0), unstated)
        self.fits: Callable[[Job, int], bool] = lambda *_: True
        # An id or a position beyond a table would kill a CUDA context.
        reading = Tables(net.get_encoder() if self.has_encoder else net)
        writing = Tables(net.get_decoder()) if self.has_encoder else reading
        self.context = min(self.context, writing.most_tokens)
        self._vocabulary = min(decoder.vocab_size, writing.vocabulary)
        self._source_vocabulary = reading.vocabulary if self.has_encoder else self._vocabulary
        self._most_prompt_tokens = self.context - 1
        if self.has_encoder:
            stated_tokens = getattr(net.config, "max_position_embeddings", 4 * _UNSTATED_CONTEXT)
            self._most_prompt_tokens = min(stated_tokens, reading.most_tokens)
        starts = (
            config.decoder_start_token_id,
            getattr(decoder, "decoder_start_token_id", None),
            config.bos_token_id,
        )
        config.decoder_start_token_id = next((each for each in starts if each is not None), 0)
        self._grammars: Grammars | None = None
        if net.main_input_name == "input_ids":
            ends = [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
            self._grammars = Grammars(self.tokenizer, decoder.vocab_size, ends)
        self._template = ChatTemplate(self.tokenizer, system_prompt)
        self._openings = [
            self._encode("prefix", text, add_special_tokens=special)
            for text in ([] if self.has_encoder else [*self._template.openings(), *public_prefixes])
            for special in (False, True)
        ]

    def make(self, row: Mapping[str, Any], settings: Settings) -> Job:
        row = {name: plain(name, value) for name, value in row.items()}
        for name in ("embedding_request", *["image"] * (self.net.main_input_name == "input_ids")):
            if np.any(row.get(name, False)):
                raise RequestError(f"input '{name}' is set, which this model does not support")
        for name in () if self.is_speech else _SPEECH_SETTINGS:
            if getattr(settings, name) is not None:
                raise RequestError(f"got the setting '{name}', which this model does not have")
        text, public, tools = "", 0, Tools.read(settings)
        if tools and not row.get("messages"):
            raise RequestError(
                "got the setting 'tools' without the input 'messages', expected both"
            )
        if self.net.main_input_name != "input_ids":
            job = self.job(None, self._features(row), settings)
        elif self.has_encoder:
            job = self.job(None, torch.tensor([self._tokens(row, tools)[1]]), settings)
        else:
            text, ids = self._tokens(row, tools)
            job = self.job(ids, None, settings)
            public = max((len(os.path.commonprefix([ids, o])) for o in self._openings), default=0)
        if "audio" in row:
            is_silent = float(abs(row["audio"]).max()) <= _SILENCE if len(row["audio"]) else True
            seconds = len(row["audio"]) / self._sampling_rate()
            job = replace(job, seconds=seconds, is_silent=is_silent)
        streams = bool(row.get("stream"))
        echo = "" if streams or row.get("exclude_input_in_output") else text
        job = replace(job, streams=streams, echo=echo, public_tokens=public, tools=tools)
        return self._with_grammar(_with_outputs(job, row))

    def _with_grammar(self, job: Job) -> Job:
        wanted, tools = requested_grammar(job.settings), job.tools
        if tools and tools.is_required:
            wanted = "tools", tools.grammar()
        elif tools and wanted and wanted[1].startswith("start:"):
            wanted = wanted[0], tools.grammar(of_text=wanted[1])
        elif tools and wanted:
            raise RequestError(
                "got a regular expression, which leaves no way to call a tool. With it, "
                "'tool_choice' is expected to be 'none', 'required' or a function"
            )
        elif tools:
            return replace(job, call_opening=self._template.call_opening())
        if not wanted:
            return job
        if not self._grammars:
            raise RequestError(f"got the setting '{wanted[0]}', which this model does not have")
        _refuse_beams(job, wanted[0])
        job.config.forced_bos_token_id = job.config.forced_eos_token_id = None
        return replace(job, grammar=self._grammars.compile(*wanted))

    def job(self, prompt: list[int] | None, source: torch.Tensor | None, settings: Settings) -> Job:
        """With no `prompt`, the decoder starts as `generate()` would start it."""
        config = copy.copy(self.config)
        vars(config).update(settings.for_generate())
        if self.is_speech:
            prompt = speech_prompt(self.net, self.tokenizer, config, settings)
        elif settings.language:
            set_target_language(self.tokenizer, config, settings.language)
        prompt = prompt or [config.decoder_start_token_id]
        stop_ids = frozenset(settings.stop_token_ids)
        if config.eos_token_id is not None and not settings.ignore_eos:
            stop_ids |= frozenset(np.ravel(config.eos_token_id).tolist())
        named = {"stop_token_ids": settings.stop_token_ids, "logit_bias": dict(settings.logit_bias)}
        for name in (
            name for name, ids in named.items() if max(ids, default=0) >= self._vocabulary
        ):
            raise RequestError(f"setting '{name}' has an id above {self._vocabulary - 1}")
        if settings.stop_token_ids:
            config.eos_token_id = sorted(stop_ids)  # So `min_tokens` holds them back too.
        if config.min_new_tokens is not None:
            config.min_length = len(prompt) + config.min_new_tokens
        if settings.stop is None:
            settings = replace(settings, stop=tuple(np.ravel(config.stop_strings or ()).tolist()))
        max_tokens = self._max_tokens(Job(prompt, source, settings, 0, config, stop_ids))
        if (least := settings.min_tokens or 0) > max_tokens:
            raise RequestError(f"setting 'min_tokens' is {least}, expected at most {max_tokens}")
        config.max_new_tokens, config.max_length = max_tokens, len(prompt) + max_tokens
        return Job(prompt, source, settings, max_tokens, config, stop_ids)

    def _max_tokens(self, job: Job) -> int:
        """A length that the client has asked for must fit the cache. Any other is cut to it."""
        room, asked = self.context - len(job.prompt), job.settings.max_tokens
        stated_length = self.net.generation_config.max_length or 0
        stated = job.config.max_new_tokens or max(stated_length - len(job.prompt), 0)
        open_ended = _OPEN_ENDED_TOKENS if self.context == _ENDLESS else room
        wanted = min(asked or stated or open_ended, room)
        if self.fits(job, wanted):
            return int(wanted)
        fitting = bisect.bisect(range(1, wanted), False, key=lambda n: not self.fits(job, n))
        if asked or not fitting:
            raise RequestError(
                f"a prompt of {job.input_tokens} tokens and {wanted} new ones need more cache than "
                f"max_state_bytes allows, expected at most {fitting} new tokens"
            )
        return fitting

    def _tokens(self, row: Mapping[str, Any], tools: Tools | None) -> tuple[str, list[int]]:
        """The prompt's own text, if it has one, and its tokens."""
        most, vocabulary = self._most_prompt_tokens, self._source_vocabulary
        name = "input_ids" if "input_ids" in row else "text_input"
        name = "messages" if row.get("messages") else name
        value, text = row.get(name, ""), ""
        if name == "messages" and row.get("text_input"):
            raise RequestError("got both 'text_input' and 'messages', expected one of them")
        if isinstance(value, bytes | str) and len(value) > _MOST_BYTES_PER_TOKEN * most:
            found = f"has {len(value)} bytes"
            raise RequestError(f"input '{name}' {found}, expected at most {most} tokens")
        if name == "input_ids":
            ids = np.ravel(value).tolist()
        elif name == "messages":
            if len(chat := self._template.render(value, tools)) > _MOST_BYTES_PER_TOKEN * most:
                found = f"has {len(chat)} characters with its tools"
                raise RequestError(f"input '{name}' {found}, expected at most {most} tokens")
            ids = self._encode(name, chat, add_special_tokens=False)
        else:
            text = _text(name, value)
            ids = self._encode(name, text) if text else []
        if not 0 < len(ids) <= most:
            found = f"has {len(ids)} tokens" if ids else "is empty"
            raise RequestError(f"input '{name}' {found}, expected 1 to {most} tokens")
        if not all(type(each) is int and 0 <= each < vocabulary for each in ids):
            raise RequestError(f"input '{name}' has a token id outside 0 to {vocabulary - 1}")
        return text, ids

    def _encode(self, name: str, text: str, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(f"input '{name}' holds text that is not valid Unicode") from None
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def _sampling_rate(self) -> int:
        return int(self._processor.feature_extractor.sampling_rate)

    def _features(self, row: Mapping[str, Any]) -> torch.Tensor:
        name = self.net.main_input_name
        if name in row:
            return torch.as_tensor(row[name])[None]
        if "audio" not in row:
            options = {"input_data_format": "channels_first", "return_tensors": "pt"}
            return torch.as_tensor(self._processor(images=row["image"], **options)[name])
        extractor = self._processor.feature_extractor
        most, rate = getattr(extractor, "n_samples", None), extractor.sampling_rate
        if most and len(row["audio"]) > most:
            found = f"input 'audio' lasts {len(row['audio']) / rate:.1f} s"
            raise RequestError(f"{found}, expected at most {most / rate:.0f} s")
        features = extractor(row["audio"], sampling_rate=rate, return_tensors="pt")
        return torch.as_tensor(features[name])


def _with_outputs(job: Job, row: Mapping[str, Any]) -> Job:
    """Notes what the client has switched on."""
    settings = job.settings
    unwanted = [name for name in _USUAL_OUTPUTS if not row.get(f"return_{name}", True)]
    unwanted += [name for name in _COSTLY_OUTPUTS if not row.get(f"return_{name}")]
    unwanted += [] if job.tools else ["tool_calls"]
    rivals = settings.logprobs
    if rivals is not None and "logprobs" in unwanted:
        unwanted.remove("logprobs")
    if rivals is None and "cumulative_logprob" not in unwanted:
        rivals = 0
    for name, is_used in (("n", settings.n > 1), ("logprobs", rivals is not None)):
        if is_used:
            _refuse_beams(job, name)
    return replace(job, unwanted=tuple(unwanted), rivals=rivals)


def _refuse_beams(job: Job, setting: str) -> None:
    if job.searches:
        found = f"got the setting '{setting}' in a search with {job.config.num_beams} beams"
        raise RequestError(f"{found}, expected it with 'num_beams' set to 1")


def plain(name: str, value: Any) -> Any:
    """A setting or a text as a Python value. Tokens, sound and pixels stay arrays."""
    is_single = is_array(value) and name not in ("input_ids", "audio") and np.prod(value.shape) == 1
    value = value.item() if is_single or isinstance(value, np.generic) else value
    if is_array(value) and name in NAMES:
        return [_text(name, each) for each in value.tolist()]
    return _text(name, value) if name in NAMES else value


def _text(name: str, value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise RequestError(f"input '{name}' is not UTF-8, from byte {error.start} on") from None
