"""Makes a job of each row: its tokens, its encoder's input and its settings, all checked."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._errors import RequestError
from .._tensors.arrays import is_array
from .settings import NAMES, Settings, parse_json

OPTIONAL_OUTPUTS = ("finish_reason", "num_input_tokens", "num_output_tokens")
_UNSUPPORTED = ("return_logprobs", "return_cumulative_logprob", "embedding_request")
# For each setting of a speech model, what its generation config must have.
_SPEECH_SETTINGS = {
    "language": "lang_to_id",
    "task": "lang_to_id",
    "no_speech_threshold": "no_timestamps_token_id",
}
_MOST_BYTES_PER_TOKEN = 64  # A longer text is refused before it is tokenized.
_DEFAULT_NEW_TOKENS = 20  # As in `generate()`.
_UNSTATED_CONTEXT = 1024


@dataclass(frozen=True, eq=False)
class Job:
    """
    Attributes:
        prompt: The decoder's first tokens. For speech, -1 stands for the language to be detected.
        source: The encoder's input, with a row axis, if the network has an encoder.
        echo: The text with which a whole reply starts.
        unwanted: The outputs that the client has not switched on.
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

    @property
    def input_tokens(self) -> int:
        return len(self.prompt) if self.source is None else self.source.shape[-1]


class JobMaker:
    def __init__(self, net: Any, processor: Any) -> None:
        self._net, self._processor = net, processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.config = config = net._prepare_generation_config(None)[0]
        self.has_encoder = bool(net.config.is_encoder_decoder)
        decoder = net.config.get_text_config(decoder=True)
        self.context: int = (
            getattr(decoder, "max_target_positions", None)
            or getattr(decoder, "max_position_embeddings", None)
            or (_UNSTATED_CONTEXT if self.has_encoder else 1 << 20)
        )
        self._vocabulary = decoder.vocab_size
        starts = (
            config.decoder_start_token_id,
            getattr(decoder, "decoder_start_token_id", None),
            config.bos_token_id,
        )
        self._start = next((each for each in starts if each is not None), 0)

    def make(self, row: Mapping[str, Any], parameters: Mapping[str, Any]) -> Job:
        """`parameters` holds the settings of a row that has no `sampling_parameters`."""
        row = {name: _plain(name, value) for name, value in row.items()}
        for name in (*_UNSUPPORTED, *["image"] * (self._net.main_input_name == "input_ids")):
            if np.any(row.get(name, False)):
                raise RequestError(f"input '{name}' is set, which this model does not support")
        sent = row.get("sampling_parameters")
        sent = parse_json("sampling_parameters", sent, dict) if sent else parameters
        own = {
            name: value for name, value in row.items() if name in NAMES and value not in ("", b"")
        }
        settings = Settings.read({**sent, **{name: _text(name, v) for name, v in own.items()}})
        for name, need in _SPEECH_SETTINGS.items():
            if getattr(settings, name) is not None and not getattr(self.config, need, None):
                raise RequestError(f"got the setting '{name}', which this model does not have")
        if self._net.main_input_name != "input_ids":
            job = self.job(self.decoder_prompt(settings), self._features(row), settings)
            text = ""
        else:
            text, ids = self._tokens(row)
            source = torch.tensor([ids]) if self.has_encoder else None
            prompt = self.decoder_prompt(settings) if self.has_encoder else ids
            job = self.job(prompt, source, settings)
        streams = bool(row.get("stream"))
        echoes = not (streams or row.get("exclude_input_in_output") or self.has_encoder)
        unwanted = tuple(name for name in OPTIONAL_OUTPUTS if not row.get(f"return_{name}", True))
        return replace(job, streams=streams, echo=text if echoes else "", unwanted=unwanted)

    def job(self, prompt: list[int], source: torch.Tensor | None, settings: Settings) -> Job:
        config = copy.copy(self.config)
        vars(config).update(settings.for_generate())
        stated = self._net.generation_config.max_length
        default = config.max_new_tokens or (stated and stated - len(prompt))
        room = self.context - len(prompt)
        wanted = settings.max_tokens or max(default or 0, 0) or _DEFAULT_NEW_TOKENS
        if (least := settings.min_tokens or 0) > wanted:
            raise RequestError(f"setting 'min_tokens' is {least}, expected at most {wanted}")
        max_tokens = min(wanted, room)
        config.max_new_tokens, config.max_length = max_tokens, len(prompt) + max_tokens
        stop_ids = frozenset(settings.stop_token_ids)
        if config.eos_token_id is not None and not settings.ignore_eos:
            stop_ids |= frozenset(np.ravel(config.eos_token_id).tolist())
        if max(settings.stop_token_ids, default=0) >= self._vocabulary:
            raise RequestError(f"setting 'stop_token_ids' has an id above {self._vocabulary - 1}")
        if settings.stop_token_ids:
            config.eos_token_id = sorted(stop_ids)  # So `min_tokens` holds them back too.
        if config.min_new_tokens is not None:
            config.min_length = len(prompt) + config.min_new_tokens
        if settings.stop is None:
            settings = replace(settings, stop=tuple(np.ravel(config.stop_strings or ()).tolist()))
        return Job(prompt, source, settings, max_tokens, config, stop_ids)

    def _tokens(self, row: Mapping[str, Any]) -> tuple[str, list[int]]:
        """The prompt's own text, if it has one, and its tokens."""
        most = self.context - 1
        if self.has_encoder:
            most = getattr(self._net.config, "max_position_embeddings", 4 * _UNSTATED_CONTEXT)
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
            ids = self._encode(name, self._chat(value), add_special_tokens=False)
        else:
            text = _text(name, value)
            ids = self._encode(name, text) if text else []
        if not 0 < len(ids) <= most:
            found = f"has {len(ids)} tokens" if ids else "is empty"
            raise RequestError(f"input '{name}' {found}, expected 1 to {most} tokens")
        if not all(type(each) is int and 0 <= each < self._vocabulary for each in ids):
            raise RequestError(f"input '{name}' has a token id outside 0 to {self._vocabulary - 1}")
        return text, ids

    def _encode(self, name: str, text: str, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(f"input '{name}' holds text that is not valid Unicode") from None
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def _chat(self, sent: Any) -> str:
        """The template is the tokenizer's own. What the client sent is only ever its data."""
        if not self.tokenizer.chat_template:
            raise RequestError("input 'messages' needs a chat template, and this model has none")
        messages = parse_json("messages", sent, list)
        for number, each in enumerate(messages or [None]):
            parts = each if isinstance(each, dict) else {}
            if not all(isinstance(parts.get(key), str) for key in ("role", "content")):
                found = f"in input 'messages', message {number} is {each!r:.80}"
                raise RequestError(f"{found}, expected an object with a role and a content text")
        options = {"tokenize": False, "add_generation_prompt": True}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template raises for a chat that it does not allow.
            raise RequestError(f"the chat template refused 'messages': {error!s:.200}") from None

    def _features(self, row: Mapping[str, Any]) -> torch.Tensor:
        name = self._net.main_input_name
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

    def decoder_prompt(self, settings: Settings) -> list[int]:
        """The decoder's start. A speech model's generation config names the tokens that follow."""
        config, prompt = self.config, [self._start]
        if languages := getattr(config, "lang_to_id", None):
            language = settings.language or getattr(config, "language", None)
            task = settings.task or getattr(config, "task", None) or "transcribe"
            if language:
                _require_one_of("language", language, [each.strip("<|>") for each in languages])
            _require_one_of("task", task, list(config.task_to_id))
            prompt += [languages[f"<|{language}|>"] if language else -1, config.task_to_id[task]]
        if untimed := getattr(config, "no_timestamps_token_id", None):
            prompt.append(untimed)
        return prompt


def _require_one_of(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise RequestError(f"setting '{name}' is {value!r:.80}, expected one of {known}")


def _plain(name: str, value: Any) -> Any:
    """A setting or a text as a Python value. Tokens, sound and pixels stay arrays."""
    is_single = is_array(value) and name not in ("input_ids", "audio") and np.prod(value.shape) == 1
    value = value.item() if is_single or isinstance(value, np.generic) else value
    if is_array(value) and name in NAMES:
        return [_text(name, each) for each in value.tolist()]
    return value


def _text(name: str, value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise RequestError(f"input '{name}' is not UTF-8, from byte {error.start} on") from None
