"""Chooses the next token of every row of a step at once, as `generate()` would for each."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional

from .._networks.transfers import upload
from .grammars import Matcher
from .prompts import Job

# `choose` does the work of these for all rows at once. A row with any other runs its own list.
_BATCHED = {
    *("RepetitionPenaltyLogitsProcessor", "MinLengthLogitsProcessor"),
    *("MinNewTokensLengthLogitsProcessor", "SuppressTokensLogitsProcessor"),
    *("SuppressTokensAtBeginLogitsProcessor", "ForcedBOSTokenLogitsProcessor"),
    *("ForcedEOSTokenLogitsProcessor", "TemperatureLogitsWarper", "TopKLogitsWarper"),
    *("TopPLogitsWarper", "MinPLogitsWarper", "_Penalties"),
}
NOT_FINITE = -1  # It stands for the token of a row whose logits allow no choice.


class _Penalties(NamedTuple):
    """The two that transformers has no logits processor for, and the client's biases."""

    job: Job

    def additions(self, text: Sequence[int]) -> tuple[Any, Any]:
        settings = self.job.settings
        tokens, counts = np.unique(np.array(text[len(self.job.prompt) :], int), return_counts=True)
        amounts = -settings.frequency_penalty * counts - settings.presence_penalty
        biased, biases = np.reshape(settings.logit_bias, (-1, 2)).T
        return np.append(tokens, biased.astype(int)), np.append(amounts, biases)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.clone()
        for row, text in zip(scores, ids.tolist(), strict=True):
            tokens, amounts = self.additions(text)
            row.index_add_(0, *upload(row.device, tokens, amounts.astype(np.float32)))
        return scores


class Warping(NamedTuple):
    """The defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Sampler:
    """One text's settings, and its own random numbers.

    Args:
        number: That of the text among its request's choices.

    Attributes:
        matcher: It knows which tokens the text's grammar allows, if there is one.
        is_batched: Whether `choose` can do the work of all its logits processors.
        warping: What `choose` is to do before it draws, or None if the row takes the best token.
    """

    def __init__(self, job: Job, net: Any, number: int = 0) -> None:
        self._job, self._net, self._number = job, net, number
        config, settings = job.config, job.settings
        self.matcher: Matcher | None = None
        self._end_tokens = (
            [] if config.eos_token_id is None else np.ravel(config.eos_token_id).tolist()
        )
        self._has_penalties = any(
            (settings.presence_penalty, settings.frequency_penalty, settings.logit_bias)
        )
        names = {type(each).__name__ for each in self._make_processors(torch.device("cpu"))}
        self.is_batched = names <= _BATCHED and np.size(config.forced_eos_token_id) == 1
        self._is_plain = not any("Warper" not in name for name in names)
        self.warping = Warping() if config.do_sample else None
        if self.warping and self.is_batched:
            stated = (getattr(config, name) for name in Warping._fields)
            pairs = zip(stated, self.warping, strict=True)
            self.warping = Warping._make(
                plain if given is None else given for given, plain in pairs
            )

    @functools.cached_property
    def random(self) -> np.random.Generator:
        seed = self._job.settings.seed
        return np.random.default_rng(None if seed is None else (seed % 2**64, self._number))

    def scores(self, texts: list[list[int]], logits: torch.Tensor) -> torch.Tensor:
        """Applies all the row's logits processors, as transformers has written them."""
        scores: torch.Tensor = self._processors(upload(logits.device, np.array(texts))[0], logits)
        return scores

    def repeated(self, text: list[int]) -> list[tuple[Any, Any]]:
        """The tokens that the repetition penalty applies to, and that penalty for each."""
        if (penalty := self._job.config.repetition_penalty or 1) == 1:
            return []
        tokens = np.unique(text)
        return [(tokens, np.full(len(tokens), penalty))]

    def additions(self, text: list[int]) -> list[tuple[Any, Any]]:
        """Tokens, and what is to be added to their logits."""
        config, is_first = self._job.config, len(text) == len(self._job.prompt)
        banned = list(config.suppress_tokens or ())
        # A forced first token moves the start of the text on by one.
        is_forced = len(self._job.prompt) == 1 and config.forced_bos_token_id is not None
        if (len(text) == 2) if is_forced else is_first:
            banned += config.begin_suppress_tokens or ()
        if len(text) < (config.min_length or 0):
            banned += self._end_tokens
        penalties = [_Penalties(self._job).additions(text)] if self._has_penalties else []
        return [(np.array(banned, int), [-math.inf] * len(banned)), *penalties]

    def forced(self, text: list[int]) -> int | None:
        config = self._job.config
        if len(text) == config.max_length - 1 and config.forced_eos_token_id is not None:
            return int(np.ravel(config.forced_eos_token_id)[0])
        return config.forced_bos_token_id if len(text) == 1 else None

    @property
    def edits_logits(self) -> bool:
        return self.is_batched and not self._is_plain

    @functools.cached_property
    def _processors(self) -> Any:
        return self._make_processors(self._net.device)

    def _make_processors(self, device: torch.device) -> Any:
        job, config = self._job, self._job.config
        self._net._prepare_special_tokens(config, True, device)
        is_text = job.source is not None and not job.source.is_floating_point()
        source = job.source if is_text else torch.from_numpy(np.array([job.prompt]))
        assert source is not None
        own: list[Any] = [_Penalties(job)] if self._has_penalties else []
        if getattr(config, "return_timestamps", None):
            own.append(transformers.WhisperTimeStampLogitsProcessor(config, len(job.prompt)))
        return self._net._get_logits_processor(
            config,
            len(job.prompt),
            source.to(device),
            logits_processor=transformers.LogitsProcessorList(own),
            device=device,
        )


def choose(logits: torch.Tensor, rows: Sequence[tuple[Sampler, list[int]] | None]) -> list[int]:
    """The next token of each row, which comes with its sampler and its text so far. For None it is
    the best token, and that row's logits stay as they are. The others' are overwritten.

    Its work on the device is the same for any number of rows, and it waits for the device once.
    """
    sampled = {number: row for number, row in enumerate(rows) if row}
    if matchers := {number: row[0].matcher for number, row in sampled.items() if row[0].matcher}:
        _forbid(logits, matchers)
    for number, (sampler, text) in sampled.items():
        if not sampler.is_batched:
            logits[number] = sampler.scores([text], logits[number : number + 1])[0]
    edited = {number: row for number, row in sampled.items() if row[0].edits_logits}
    drawing = {number: row[0] for number, row in sampled.items() if row[0].warping}
    edits = _edits(edited, logits.shape[1]) if edited else []
    draws = _draws(drawing, logits.shape[1]) if drawing else []
    sent = upload(logits.device, *edits, *draws) if edits or draws else []
    if edits:
        _edit(logits.view(-1), *sent[: len(edits)])
    tokens = _best(logits)
    if draws:
        numbers, *settings = sent[len(edits) :]
        warpings = [each.warping for each in drawing.values() if each.warping]
        drawn = _draw(logits.index_select(0, numbers), warpings, *settings)
        tokens = tokens.index_copy(0, numbers, drawn).where(tokens != NOT_FINITE, NOT_FINITE)
    chosen: list[int] = tokens.tolist()
    for number, (sampler, text) in edited.items():
        if chosen[number] != NOT_FINITE and (forced := sampler.forced(text)) is not None:
            chosen[number] = forced
    return chosen


def _forbid(logits: torch.Tensor, matchers: dict[int, Matcher]) -> None:
    masks = [each.forbidden()[: logits.shape[1]] for each in matchers.values()]
    numbers, forbidden = upload(logits.device, np.array(list(matchers)), np.stack(masks))
    logits[numbers] = logits.index_select(0, numbers).masked_fill_(forbidden, -math.inf)


def _best(logits: torch.Tensor) -> torch.Tensor:
    if logits.is_cpu:  # NumPy's search uses vector instructions, and takes a tenth of torch's time.
        values = logits.numpy()
        best = values.argmax(1)
        is_finite = np.isfinite(values[np.arange(len(best)), best])
        return torch.from_numpy(np.where(is_finite, best, NOT_FINITE))
    highest, tokens = logits.max(1)
    return tokens.where(highest.isfinite(), NOT_FINITE)


def _edits(rows: dict[int, tuple[Sampler, list[int]]], vocabulary: int) -> list[Any]:
    """The places in the flattened logits that are penalized for a repetition, with their penalties,
    and those to which something is added, with the amounts."""

    def joined(parts: list[tuple[int, Any, Any]]) -> list[Any]:
        if not parts:
            return [np.empty(0, np.int64), np.empty(0, np.float32)]
        numbers, tokens, amounts = zip(*parts, strict=True)
        starts = np.repeat(numbers, list(map(len, tokens))) * vocabulary
        exists = (every := np.concatenate(tokens)) < vocabulary
        return [(starts + every)[exists], np.concatenate(amounts, dtype=np.float32)[exists]]

    repeated = [
        (n, *each) for n, (sampler, text) in rows.items() for each in sampler.repeated(text)
    ]
    added = [(n, *each) for n, (sampler, text) in rows.items() for each in sampler.additions(text)]
    return joined(repeated) + joined(added)


def _edit(logits: Any, repeated: Any, penalties: Any, added: Any, amounts: Any) -> None:
    if len(repeated):
        before = logits[repeated]
        logits[repeated] = torch.where(before < 0, before * penalties, before / penalties)
    logits.index_add_(0, added, amounts)


def _draws(samplers: dict[int, Sampler], vocabulary: int) -> list[Any]:
    """The rows that draw, their settings, and the random numbers of their two races."""
    side = math.isqrt(vocabulary - 1) + 1
    settings = np.array([each.warping for each in samplers.values()], np.float32)
    settings[settings[:, 1] == 0, 1] = vocabulary
    noise = [each.random.standard_exponential((2, side)) for each in samplers.values()]
    return [np.array(list(samplers)), settings, np.array(noise, np.float32).clip(1e-30)]


def _draw(logits: torch.Tensor, warpings: list[Warping], settings: Any, noise: Any) -> torch.Tensor:
    """The token whose probability over an exponential number is highest is a fair draw, and unlike
    a walk along the running sum it is hardly ever changed by rounding. One race among groups of
    tokens and one within the winner need few enough numbers for the host to make them."""
    temperature, top_k, top_p, min_p = settings[..., None].unbind(1)
    (rows, vocabulary), side = logits.shape, noise.shape[2]
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature).exp_()
    least = min_p
    if cut := [each.top_k or vocabulary for each in warpings if each.top_k or each.top_p < 1]:
        best = _highest(weights, min(max(cut), vocabulary))
        best = best.where(torch.arange(best.shape[1], device=best.device) < top_k, 0)
        sums = best.cumsum(1)
        is_kept = (best > 0) & ((sums - best < top_p * sums[:, -1:]) | (top_p >= 1))
        is_cut = (top_k < vocabulary) | (top_p < 1)
        least = least.maximum(best.where(is_kept, 1).amin(1, keepdim=True) * is_cut)
    weights = weights.where(weights >= least, 0)
    groups = functional.pad(weights, (0, side * side - vocabulary)).view(rows, side, side)
    group = (groups.sum(2) / noise[:, 0]).argmax(1)
    members = groups[torch.arange(rows, device=group.device), group]
    tokens: torch.Tensor = group * side + (members / noise[:, 1]).argmax(1)
    return tokens


def _highest(weights: torch.Tensor, count: int) -> torch.Tensor:
    """So many of each row's values, in falling order."""
    if count < weights.shape[1]:
        return weights.topk(count).values
    return weights.sort(descending=True).values
