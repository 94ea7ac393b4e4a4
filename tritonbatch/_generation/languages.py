"""The tokens that tell a translator, or a speech model, which language to write."""

import types
from typing import Any

import torch

from .._errors import RequestError
from .settings import Settings

UNKNOWN_LANGUAGE = -1  # It holds the place of the language that Whisper is yet to detect.


def speech_prompt(net: Any, tokenizer: Any, config: Any, settings: Settings) -> list[int]:
    """The tokens that Whisper's own `generate()` would start with."""
    for name in ("language", "task"):
        if value := getattr(settings, name):
            if not getattr(config, "lang_to_id", None):
                raise RequestError(f"got the setting '{name}', but this model knows only English")
            setattr(config, name, value)
    if settings.task and settings.task not in config.task_to_id:
        found = f"setting 'task' is {settings.task!r:.80}"
        raise RequestError(f"{found}, expected one of {list(config.task_to_id)}")
    is_timed = settings.return_timestamps or getattr(config, "return_timestamps", None)
    config.return_timestamps = bool(is_timed)
    # A row detects its language in its own first step, so this stand-in only marks the place.
    unknown = torch.tensor([UNKNOWN_LANGUAGE])
    stand_in = types.SimpleNamespace(detect_language=lambda **_: unknown, device="cpu")
    try:
        tokens = type(net)._retrieve_init_tokens(stand_in, None, 1, config, net.config, 0, {})
    except ValueError:
        if not settings.language:
            raise
        codes = [each.strip("<|>") for each in config.lang_to_id]
        found = f"setting 'language' is {settings.language!r:.80}"
        raise RequestError(f"{found}, expected a name such as 'french' or one of {codes}") from None
    return [*_earlier_text(tokenizer, settings.prompt, net.config), *tokens[0].tolist()]


def _earlier_text(tokenizer: Any, prompt: str | None, config: Any) -> list[int]:
    """Whisper takes a prompt for what was said before. Its end may fill half of the context."""
    if not prompt:
        return []
    try:
        marker, *words = tokenizer.get_prompt_ids(prompt, return_tensors="np").tolist()
    except (ValueError, TypeError):
        found = f"setting 'prompt' is {prompt!r:.80}"
        raise RequestError(f"{found}, expected text with no special token") from None
    return [marker, *words[-(config.max_target_positions // 2 - 1) :]]


def set_target_language(tokenizer: Any, config: Any, language: str) -> None:
    """Makes a translator, such as NLLB, M2M100 or mBART, write that language."""
    if not hasattr(tokenizer, "src_lang"):
        raise RequestError("got the setting 'language', which this model does not have")
    known = getattr(tokenizer, "lang_code_to_id", None) or {
        each.content: number
        for number, each in tokenizer.added_tokens_decoder.items()
        if not each.content.startswith("<")
    }
    if language not in known:
        raise RequestError(f"setting 'language' is {language!r:.80}, expected one of {list(known)}")
    # The first mBART starts its decoder with the language. Later ones put it after their start.
    starts_with_it = type(tokenizer).__name__.removesuffix("Fast") == "MBartTokenizer"
    name = "decoder_start_token_id" if starts_with_it else "forced_bos_token_id"
    setattr(config, name, known[language])
