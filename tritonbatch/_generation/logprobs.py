"""The log probabilities of chosen tokens and of their best rivals, in the form of vLLM's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .._networks.transfers import upload

_LOWEST = -9999.0  # As in OpenAI's API, it stands for a probability of 0, which JSON cannot hold.


class Logprob(NamedTuple):
    token: int
    logprob: float
    rank: int


class StepLogprobs:
    """Those of the network itself, before any setting has changed its logits.

    Args:
        rivals: For the number of each row of `logits` that is wanted, how many of its best tokens.
    """

    def __init__(self, logits: torch.Tensor, rivals: dict[int, int]) -> None:
        self._rivals = rivals
        (numbers,) = upload(logits.device, np.array(list(rivals)))
        self._values = logits.index_select(0, numbers).log_softmax(-1)

    def of(self, tokens: Sequence[int]) -> dict[int, list[Logprob]]:
        """For each wanted row, its token and then the best ones. It waits for the device once."""
        values, chosen = self._values, [max(tokens[number], 0) for number in self._rivals]
        own = values.gather(1, upload(values.device, np.array(chosen))[0][:, None])
        most = min(max(self._rivals.values()), values.shape[1])
        best, best_tokens = values.topk(most)
        ranks = (values > own).sum(1, keepdim=True) + 1
        rows = torch.cat([own, ranks, best, best_tokens], 1).clamp(min=_LOWEST).tolist()
        found = {}
        for (number, count), token, row in zip(self._rivals.items(), chosen, rows, strict=True):
            rivals = zip(
                map(int, row[2 + most :][:count]), row[2:], range(1, most + 1), strict=False
            )
            found[number] = [Logprob(token, row[0], int(row[1])), *map(Logprob._make, rivals)]
        return found


def described(logprobs: list[Logprob], tokenizer: Any) -> dict[int, dict[str, Any]]:
    """The chosen token comes first."""
    entries = {}
    for token, logprob, rank in logprobs:
        text, data = _spelling(tokenizer, token)
        entries[token] = {"logprob": logprob, "rank": rank, "decoded_token": text, "bytes": data}
    return entries


@functools.lru_cache(1 << 14)
def _spelling(tokenizer: Any, token: int) -> tuple[str, tuple[int, ...]]:
    """A token's text and its bytes. Only the bytes are exact for a part of a character."""
    # Some tokenizers drop the space before the first word, so another word goes in front.
    word = tokenizer.encode("a", add_special_tokens=False)
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    text = decode([*word, token]).removeprefix(decode(word))
    if "\ufffd" not in text or "\ufffd" in (name := tokenizer.convert_ids_to_tokens(token)):
        return text, tuple(text.encode())
    if name.startswith("<0x"):
        return text, (int(name[1:-1], 16),)
    numbers = {letter: number for number, letter in bytes_to_unicode().items()}
    return text, tuple(numbers[letter] for letter in name)
