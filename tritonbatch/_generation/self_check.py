"""Finds out at load which cache gives a network the logits of `generate()`: ours, or its own."""

import contextlib
import math
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from .._errors import ConfigError
from .._networks.comparing import is_close
from .._networks.copies import trial
from .._networks.errors import UnsupportedError, reason_for
from .._networks.modes import switched_on
from .._networks.native.projection import projections_in
from .._networks.samples import find_sample
from .._networks.tables import guessing
from .._networks.unpad.rotary import shared_length
from .._networks.unpad.self_check import trial_ids
from .._networks.unpad.watching import Watcher
from .cache_plan import CachePlan
from .network import SteppedNetwork
from .own_cache import OwnCache
from .paged import PagedCache, Run
from .prompts import Job, JobMaker
from .rows import Row
from .settings import Settings

_TRIAL_LENGTHS, _TRIAL_TOKENS = (19, 5), 4
_LEAST_LONG_ROW = 600


def plan_cache(served: Any, jobs: JobMaker, budget: int) -> tuple[CachePlan, str]:
    """The plan and, if it has no paged cache, the reason.

    `served` is the network as the author gave it, whose `generate()` is the measure. Both sides
    multiply with the same weights, so that a lower precision hides no fault.
    """
    try:
        with trial(served), guessing(served):
            return _SelfCheck(served, jobs, budget).find_plan()
    except Exception as error:
        raise ConfigError(
            f"tb.Generator: {type(served).__name__} cannot be served step by step, because "
            f"{reason_for(error)}. To serve it one request at a time, call its generate() in the "
            "predict of a tb.Model"
        ) from error


class _SelfCheck:
    def __init__(self, served: Any, jobs: JobMaker, budget: int) -> None:
        self._served, self._net, self._maker, self._budget = served, jobs.net, jobs, budget
        precisions = (each.precision for each in projections_in(self._net).values())
        self._rounding = next(filter(None, precisions), self._net.dtype)
        with switched_on("unrecorded"):
            self._jobs = self._trial_jobs()
            self._texts, self._logits = zip(*map(self._generate, self._jobs), strict=True)

    def find_plan(self) -> tuple[CachePlan, str]:
        net, context, problem = self._net, self._maker.context, ""
        plan = CachePlan(budget=self._budget)
        for gathers in (False, True) if self._maker.has_encoder else (False,):
            try:
                longest = context if self._maker.has_encoder else min(shared_length(net), context)
                with switched_on("unrecorded"):
                    network = SteppedNetwork(net, self._jobs[0].source, longest, gathers)
                plan.fixed_source_length = self._compare(network)
            except Exception as error:
                problem = problem or reason_for(error)
            else:
                plan.network, plan.longest_paged = network, longest
                plan.block_size = network.block_size
                plan.block_bytes = network.block_size * network.token_shape.bytes
                break
        if plan.longest_paged < context:
            self._compare_own_cache(plan)
        return plan, problem

    def _compare(self, network: SteppedNetwork) -> int:
        """Leaves the network with the fastest way that is right. Returns the length of the
        encoder's output."""
        network.record_natively()
        ways = network.ways()
        while True:
            network.way, network.block_size = ways[0]
            try:
                source_length = self._compare_steps(network)
                self._compare_a_long_row(network)
                return source_length
            except Exception as error:
                if not network.reason_for_python:
                    network.forget_recording(f"natively {reason_for(error)}")
                elif not (ways := ways[1:]):
                    raise

    def _trial_jobs(self) -> list[Job]:
        net, jobs = self._net, self._maker
        language = "en" if getattr(jobs.config, "lang_to_id", None) else None
        settings = Settings(_TRIAL_TOKENS, temperature=0, num_beams=1, language=language)
        if net.main_input_name != "input_ids":
            found = find_sample(net)
            if not found:
                raise UnsupportedError("no input for its encoder can be made up")
            source = found[0].kwargs[net.main_input_name].cpu()
            return [jobs.job(None, each, settings) for each in (source, source.flip(-1) / 2)]
        ids = [trial_ids(net, (1, length), length).cpu() for length in _TRIAL_LENGTHS]
        if jobs.has_encoder:
            return [jobs.job(None, each, settings) for each in ids]
        return [jobs.job(each[0].tolist(), None, settings) for each in ids]

    def _generate(self, job: Job) -> tuple[list[int], list[torch.Tensor]]:
        """The prompt with what `generate()` adds to it, and the logits of each new token."""
        net, prompt = self._net, torch.tensor([job.prompt], device=self._net.device)
        given: dict[str, Any] = {"input_ids": prompt}
        if job.source is not None:
            source = job.source.to(
                net.device, net.dtype if job.source.is_floating_point() else None
            )
            given = {net.main_input_name: source, "decoder_input_ids": prompt}
        if "input_ids" in given:
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        # Whisper's own `generate` builds its prompt and its segments, which are tested apart.
        generate = self._served.generate
        if self._maker.is_speech:
            generate = GenerationMixin.generate.__get__(net)
        found = generate(
            **given,
            max_length=None,
            max_new_tokens=_TRIAL_TOKENS,
            min_new_tokens=_TRIAL_TOKENS,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            stop_strings=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return found.sequences[0].tolist(), [each[0].float() for each in found.logits]

    def _require_logits(self, found: torch.Tensor, row: int, computed: int, how: str) -> None:
        """The logits after so many tokens of a trial's text must be those of `generate()`."""
        made = computed - len(self._jobs[row].prompt)
        if made >= 0 and not is_close(found, self._logits[row][made], self._rounding):
            raise UnsupportedError(f"its logits differ from those of generate() {how}")

    def _new_cache(self, network: SteppedNetwork, blocks: int) -> PagedCache:
        cache = PagedCache(network.token_shape, blocks, network.block_size)
        cache.tensor.fill_(math.nan)
        return cache

    def _compare_steps(self, network: SteppedNetwork) -> int:
        """Feeds two rows what `generate()` gave them, with the second joining a step late, and
        then many copies of one row at once. Returns the length of the encoder's output."""
        jobs, texts = self._jobs, [each[:-1] for each in self._texts]
        keys = [network.source_keys(job.source) for job in jobs if job.source is not None]
        lengths = [each[0].shape[1] for each in keys] or [0, 0]
        each = -(-max(*lengths, *map(len, texts)) // network.block_size)
        blocks = torch.arange(4 * each).view(each, 4).T.tolist()  # No two of a row are neighbours.
        cache = self._new_cache(network, 4 * each)
        for row, source_keys in enumerate(keys):
            cache.write(blocks[2 + row], *source_keys)
        computed = [0, 0]
        while rows := [n for n in (0, 1) if computed[n] < len(texts[n]) and (computed[0] or not n)]:
            runs = []
            for n in rows:
                first = computed[n]
                computed[n] += 1 if network.gathers else max((len(jobs[n].prompt) - first) // 2, 1)
                tokens = texts[n][first : computed[n]]
                runs.append(Run(tokens, first, blocks[n], blocks[2 + n], lengths[n]))
            # A layer that numbers its tokens by itself would take each of them for the first.
            is_watched = network.reason_for_python and not keys
            with Watcher(1) if is_watched else contextlib.nullcontext():
                logits = network.step(cache, runs, [True] * len(runs))
            for n, found in zip(rows, logits, strict=True):
                self._require_logits(found, n, computed[n], "when rows share a step")
        # Experts that take only so many tokens would let the rows of a step crowd each other out.
        capacity = max(_stated_numbers(self._net.config, "capacity"), default=0)
        if capacity:
            last = Run(texts[0][-1:], len(texts[0]) - 1, blocks[0], blocks[2], lengths[0])
            (found,) = network.step(cache, [last] * (capacity + 1), [False] * capacity + [True])
            self._require_logits(found, 0, len(texts[0]), "when many rows share a step")
        return lengths[0]

    def _compare_a_long_row(self, network: SteppedNetwork) -> None:
        """A window, or a scale that grows with the position, shows only far into a row. Computing
        such a row would take long, so both caches are filled with the same made-up keys."""
        net, longest, block_size = self._net, network.longest_row, network.block_size
        layers, heads, size, dtype, device = network.token_shape
        if self._maker.has_encoder:
            return
        reaches = _stated_numbers(net.config, "window", "chunk_size", "floor_scale")
        fitting = self._budget // network.token_shape.bytes
        length = max(
            [_LEAST_LONG_ROW, *(each + 2 * block_size for each in reaches if each < longest)]
        )
        blocks = (min(length, longest, fitting) - 1) // block_size
        if blocks < 2:
            return
        # The first block has far larger values than the one that repeats, so a window shows.
        cache, table = self._new_cache(network, 3), [0, *[1] * (blocks - 1), 2]
        made_up = torch.randn(
            2, 2 * block_size, heads, size, generator=torch.Generator().manual_seed(0)
        )
        made_up[1, :block_size] *= blocks
        made_up = made_up.to(device, dtype)
        cache.write([0, 1], *made_up[:, None].expand(-1, layers, -1, -1, -1))
        places = torch.tensor(
            [block * block_size + n for block in table[:-1] for n in range(block_size)]
        )
        own, keys_and_values = DynamicCache(config=net.config), made_up[:, places].transpose(1, 2)
        for layer in range(layers):
            own.update(*keys_and_values[:, None], layer)
        token = self._texts[0][:1]
        ids, position = (torch.tensor([each], device=net.device) for each in (token, [len(places)]))
        with switched_on("unrecorded"):
            expected = net(ids, position_ids=position, **{network.cache_name: own}).logits[0, -1]
        (found,) = network.step(cache, [Run(token, len(places), table, [], 0)], [True])
        if not is_close(found, expected.float(), self._rounding):
            raise UnsupportedError("its logits differ far into a row")

    def _compare_own_cache(self, plan: CachePlan) -> None:
        """Two rows take turns, which shows a network that keeps a row's state on itself."""
        rows = [Row(job, self._net, self._maker.tokenizer) for job in self._jobs]
        for row, text in zip(rows, self._texts, strict=True):
            row.beams = [text]
        caches = [OwnCache(self._net, row, len(row.job.prompt)) for row in rows]
        sizes = []
        for made in range(_TRIAL_TOKENS):
            for number, (row, cache) in enumerate(zip(rows, caches, strict=True)):
                end = len(row.job.prompt) + made
                self._require_logits(cache.logits(row, end)[0], number, end, "when rows take turns")
            sizes.append(caches[0].size())
        plan.own_token_bytes = max(sizes[-1] - sizes[-2], 0)
        tokens = len(self._texts[0]) - 1 + plan.source_length(self._jobs[0])
        plan.own_fixed_bytes = max(sizes[-1] - tokens * plan.own_token_bytes, 1)


def _stated_numbers(config: Any, *words: str) -> list[int]:
    """The whole numbers that a config, or one within it, has under a name with any of the words."""
    found, settings = [], config if isinstance(config, dict) else config.to_dict()
    for name, value in settings.items():
        if isinstance(value, dict):
            found += _stated_numbers(value, *words)
        elif type(value) is int and value > 0 and any(word in str(name) for word in words):
            found.append(value)
    return found
