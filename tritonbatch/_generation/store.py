"""The key-value cache as a store: it plans each step's tokens, computes them and commits them."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from .._engine.records import Outputs, Reply, Rows
from .._plan.planner import SLICE_FIXED_COSTS
from .._spec.options import Options
from .._tensors.batch import Batch
from .._tensors.device import Device
from .attention import Run
from .blocks import BLOCK, Blocks, Key
from .generation import Generation
from .rows import Progress, Row

_FIRST_CHUNK, _LARGEST_CHUNK = 2 * BLOCK, 8192


class KeyValueStore:
    """A row reserves the blocks for its whole length when it starts, so it never runs short."""

    slices_itself, can_repeat_steps = True, False

    def __init__(self, generation: Generation, options: Options, device: Device) -> None:
        self._generation, self._options, self._device = generation, options, device
        self._network = network = generation.network
        self._shares_prefixes = options.prefix_cache and not generation.jobs.has_encoder
        self._chunk, self._fastest = _FIRST_CHUNK, math.inf
        count = options.max_state_bytes // generation.block_bytes if network else 0
        self._blocks = Blocks(count)
        if network:
            layers, pair, *head = network.token_shape
            shape = (layers, pair, count * BLOCK, *head)
            self._pool = torch.empty(shape, dtype=network.dtype, device=network.net.device)

    def reserve(self, rows: Rows) -> None:
        job = rows.inputs["job"].item()
        rows.slot.state = self._generation.new_row(job)
        # Rows for `generate()` share a call only with their own kind.
        kind = ("batch", tuple, self._generation.batch_key(job))
        rows.group = rows.group._replace(settings=(*rows.group.settings, kind), exact_sizes=())

    def growth(self, rows: Rows) -> float:
        return 0 if rows.slot.state_bytes else self._generation.bytes_for(rows.slot.state.job)

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        batch = self._device.collate(rows[0].group.layout, [each.inputs for each in rows])
        batch.compute = lambda: self.compute([each.slot.state for each in rows])  # type: ignore[attr-defined]
        return batch

    @torch.inference_mode()  # The engine does not enter it for a model that has NumPy arrays.
    def compute(self, rows: list[Row]) -> dict[str, Any]:
        """Takes a step, and returns what each row would say now."""
        if self._generation.batch_key(rows[0].job) is None:
            self._step([row for row in rows if not row.pending])
        else:
            self._generation.generate([row for row in rows if not row.pending])
        made = [(row, row.pending or Progress([])) for row in rows]
        return {
            "text_output": [row.text_with(each) for row, each in made],
            "token": [(each.tokens or row.tokens)[-1] for row, each in made],
            "finish_reason": [str(each.finish_reason) for _, each in made],
            "num_input_tokens": [row.job.input_tokens for row in rows],
            "num_output_tokens": [row.unsent_tokens + each.new_tokens for row, each in made],
            "done": [each.finish_reason is not None for _, each in made],
        }

    def _step(self, rows: list[Row]) -> None:
        """Every row that decodes gets its token. Prompts share what is left of a time slice."""
        assert self._network
        started, room = time.perf_counter(), self._chunk
        runs: dict[Row, Run] = {}
        claimed: set[Key] = set()
        for row in rows:
            if row.job.source is not None and not row.source_length:
                if room <= 0:
                    continue
                room -= self._encode(row, row.job.source)
            if self._shares_prefixes and len(row.tokens) - row.computed > 1:
                row.computed = max(row.computed, self._blocks.reuse(row.lease, row.tokens))
                key = row.lease.next_key(row.tokens)
                if len(key[1]) == BLOCK and key in claimed:
                    continue  # Another row is computing these tokens.
                claimed.add(key)
            count = len(row.tokens) - row.computed
            if count > 1:
                # The few first tokens of a row whose encoder has run never wait.
                most = max(room, BLOCK if row.source_length else 0)
                count = 1 if self._network.gathers else min(count, most)
                room -= count
            if count > 0:
                self._blocks.extend(row.lease, row.computed + count)
                tokens = row.tokens[row.computed : row.computed + count]
                blocks = (row.lease.blocks, row.source_lease.blocks)
                runs[row] = Run(tokens, row.computed, *blocks, row.source_length)
        if not runs:
            return
        ends = [run.first + len(run.tokens) == len(row.tokens) for row, run in runs.items()]
        logits = self._network.step(self._pool, list(runs.values()), ends)
        found = zip(logits, logits.argmax(-1).tolist(), strict=True)
        for (row, run), is_end in zip(runs.items(), ends, strict=True):
            row.pending = row.choose(*next(found)) if is_end else None
            row.computed = run.first + len(run.tokens)
        self._learn(self._chunk - room, time.perf_counter() - started)

    def _encode(self, row: Row, source: torch.Tensor) -> int:
        assert self._network
        keys = self._network.source_keys(source)
        self._blocks.extend(row.source_lease, keys.shape[2])
        self._network.write(self._pool, row.source_lease.blocks, keys)
        row.source_length = keys.shape[2]
        return row.source_length

    def _learn(self, prompt_tokens: int, seconds: float) -> None:
        """Sizes the next chunk of prompts by the time that a full one has taken."""
        self._fastest = min(self._fastest, seconds)
        stated = self._options.time_slice_ms
        length = SLICE_FIXED_COSTS * self._fastest if stated is None else stated / 1000
        if prompt_tokens >= self._chunk or (prompt_tokens and seconds > length):
            fitting = prompt_tokens * length / max(seconds, 1e-6)
            self._chunk = int(min(max(fitting, BLOCK), 2 * self._chunk, _LARGEST_CHUNK))

    def commit(
        self, rows: list[Rows], results: Mapping[str, Any], outputs: list[Outputs], done: list[bool]
    ) -> list[Reply | None]:
        replies: list[Reply | None] = []
        for each, answer in zip(rows, outputs, strict=True):
            row: Row = each.slot.state
            each.slot.state_bytes = self._generation.bytes_for(row.job)
            progress, row.pending = row.pending or Progress([]), None
            row.tokens += progress.tokens
            row.unsent_text += progress.text
            row.unsent_tokens += progress.new_tokens
            if self._shares_prefixes:
                self._blocks.publish(row.lease, row.tokens, row.computed)
            if progress.finish_reason or (row.job.streams and progress.new_tokens):
                replies.append({k: v for k, v in answer.items() if k not in row.job.unwanted})
                row.unsent_text, row.unsent_tokens = "", 0
            else:
                replies.append(None)
        return replies

    def evict(self, rows: Rows) -> bool:
        """The row keeps its tokens, and later computes them again as a prompt."""
        self.free(rows)
        return True

    def free(self, rows: Rows) -> None:
        row: Row = rows.slot.state
        self._blocks.release(row.lease)
        self._blocks.release(row.source_lease)
        row.computed = row.source_length = rows.slot.state_bytes = 0
