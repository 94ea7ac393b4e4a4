"""The key-value cache as a store: it says what each row needs, and lends it blocks as they fill."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from .._engine.engine import Engine
from .._engine.records import Outputs, Reply
from .._schedule.records import Rows
from .._tensors.batch import Batch
from .blocks import BlockPool, Key, Prefix
from .cache_plan import CachePlan
from .paged import PagedCache
from .rows import Row

_EVERYONE = "everyone"


class KeyValueStore:
    """
    Args:
        cache: The paged keys and values, which the runner reads and writes.
    """

    can_evict = True  # A row keeps its tokens, and later computes them again as a prompt.
    can_repeat_steps = False

    def __init__(self, plan: CachePlan, cache: PagedCache | None, engine: Engine) -> None:
        self._plan, self._cache, self._options = plan, cache, engine.signature.options
        self._device, self._stats = engine.device, engine.stats
        self._blocks = BlockPool(plan.budget // plan.block_bytes if cache else 0)
        self._block_size = plan.block_size
        self._own_cache_bytes = 0  # Those of the rows that use the network's own cache.

    @property
    def used_bytes(self) -> int:
        lent = self._blocks.count - self._blocks.free_count
        return lent * self._plan.block_bytes + self._own_cache_bytes

    def free_bytes(self) -> float:
        return self._plan.budget - self.used_bytes

    def start(self, rows: Rows) -> None:
        row: Row = rows.inputs["row"].item()
        rows.slot.state, salt = row, row.job.settings.cache_salt
        rows.group = rows.group._replace(exact_sizes=())
        # A hit shows in the time to the first token, so it would tell one client of another's text.
        if self._options.prefix_cache is False or row.source is not None:
            row.cache_scope = None
        elif self._options.prefix_cache:
            row.cache_scope = _EVERYONE
        else:
            row.cache_scope = ("salt", salt) if salt else rows.request.number

    def needs(self, rows: Rows) -> tuple[int, int, float, float, Hashable]:
        row: Row = rows.slot.state
        plan, beams = self._plan, len(row.beams)
        if row.is_idle:
            return 1, 1, 0, 0, None  # Its step computes nothing.
        if not plan.is_paged(row):
            least = beams * (1 if row.own_cache else plan.first_tokens(row))
            tokens = beams * (row.length - row.computed)
            source = 0 if row.own_cache else plan.source_length(row.job)
            needed = max(plan.own_bytes(row.job, row.length) - rows.slot.state_bytes, 0)
            return tokens + source, least + source, needed, rows.slot.state_bytes, None
        prefixes = self._known_prefixes(row) if row.length - row.computed > 1 else row.prefixes
        computed = max(row.computed, len(prefixes) * self._block_size)
        tokens, least = beams * max(row.length - computed, 1), beams
        if row.source is not None and not row.cached_source_length:
            tokens = least = tokens + plan.source_length(row.job)  # An encoder runs in one piece.
        has_block_to_share = beams == 1 and row.length > (len(prefixes) + 1) * self._block_size
        shared = (
            self._key(row, prefixes) if has_block_to_share and row.cache_scope is not None else None
        )
        sizes = (self._needed_blocks(row), self._own_blocks(row))
        return tokens, least, sizes[0] * plan.block_bytes, sizes[1] * plan.block_bytes, shared

    def allot(self, rows: Rows) -> None:
        row: Row = rows.slot.state
        self._follow(rows)
        self._stats.input_tokens += 0 if rows.slot.calls else row.job.input_tokens
        if row.is_idle:
            return
        row.scheduled = rows.slot.tokens
        if not self._plan.is_paged(row):
            self._count_own_cache(rows, self._plan.own_bytes(row.job, row.length))
            return
        row.block_tables = row.block_tables or [[] for _ in row.beams]
        self._use_known_prefixes(row)
        if row.allotted_tokens < row.length:
            self._extend(row)

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        return self._device.collate(rows[0].group.layout, [each.inputs for each in rows])

    def commit(
        self, rows: list[Rows], results: Mapping[str, Any], outputs: list[Outputs], done: list[bool]
    ) -> list[Reply | None]:
        replies: list[Reply | None] = []
        for each, answer in zip(rows, outputs, strict=True):
            row: Row = each.slot.state
            self._publish(row)
            self._follow(each)
            if row.failure:
                replies.append(row.failure)
            elif row.has_news:
                reply = {k: v for k, v in answer.items() if k not in row.job.unwanted}
                replies.append(_of_all_choices(row, reply) if row.choices[1:] else reply)
                for choice in row.choices:
                    self._stats.output_tokens += choice.unsent_tokens
                    choice.mark_sent()
            else:
                replies.append(None)
        return replies

    def free(self, rows: Rows) -> None:
        row: Row = rows.slot.state
        for table in (*row.block_tables, row.source_block_table):
            self._blocks.release(table)
        self._count_own_cache(rows, 0)
        row.block_tables, row.source_block_table, row.prefixes = [], [], []
        row.computed = row.cached_source_length = row.allotted_tokens = 0
        row.own_cache, row.parents, row.has_started_over = None, None, False

    def _count_own_cache(self, rows: Rows, size: int) -> None:
        self._own_cache_bytes += size - rows.slot.state_bytes
        rows.slot.state_bytes = size

    def _follow(self, rows: Rows) -> None:
        """Brings the row's blocks into line with what its last step has made of it."""
        row: Row = rows.slot.state
        if row.has_started_over or (row.block_tables and not self._plan.is_paged(row)):
            self.free(rows)
        elif row.parents is not None and row.block_tables:
            before = row.block_tables
            row.block_tables = [list(map(self._blocks.share, before[n])) for n in row.parents]
            row.parents = None
            for table in before:
                self._blocks.release(table)

    def _own_blocks(self, row: Row) -> int:
        """At least so many blocks are used by no other row."""
        table, users = row.block_tables[0] if row.block_tables else [], self._blocks.users
        shared = sum(users[each.block] > len(row.block_tables) for each in row.prefixes)
        count = len(set().union(*row.block_tables)) if row.block_tables[1:] else len(table)
        return count - shared + len(row.source_block_table)

    def _needed_blocks(self, row: Row) -> int:
        """At most so many more blocks hold all the row's tokens."""
        if row.allotted_tokens >= row.length:
            return 0
        beams, blocks = len(row.beams), self._plan.blocks_for(row.length)
        if row.block_tables:
            # A beam that shares its last block with another must copy it before it writes.
            return beams if beams > 1 else blocks - len(row.block_tables[0])
        shared = row.shared_length(self._block_size) // self._block_size
        return (
            shared
            + beams * (blocks - shared)
            + self._plan.blocks_for(self._plan.source_length(row.job))
        )

    def _extend(self, row: Row) -> None:
        pool, first_table = self._blocks, row.block_tables[0]
        shared = row.shared_length(self._block_size) // self._block_size if row.beams[1:] else 0
        for table in row.block_tables:
            if table and row.computed % self._block_size and pool.users[table[-1]] > 1:
                self._copy_last_block(table)
            while len(table) < self._plan.blocks_for(row.length):
                is_shared = table is not first_table and len(table) < shared
                table.append(pool.share(first_table[len(table)]) if is_shared else pool.take())
        missing = self._plan.blocks_for(self._plan.source_length(row.job)) - len(
            row.source_block_table
        )
        row.source_block_table += [pool.take() for _ in range(missing)]
        row.allotted_tokens = row.length

    def _copy_last_block(self, table: list[int]) -> None:
        old, new = table[-1], self._blocks.take()
        assert self._cache
        self._cache.copy_block(old, new)
        self._blocks.release([old])
        table[-1] = new

    # The prefix cache.

    def _key(self, row: Row, prefixes: list[Prefix]) -> Key:
        """That of the row's block after these. The author's own text is no client's secret."""
        end = (len(prefixes) + 1) * self._block_size
        scope = _EVERYONE if end <= row.job.public_tokens else row.cache_scope
        return (
            prefixes[-1] if prefixes else None,
            scope,
            tuple(row.beams[0][end - self._block_size : end]),
        )

    def _known_prefixes(self, row: Row) -> list[Prefix]:
        """The row's prefixes, with those that other rows have computed since. The last token is
        always left, since its logits are needed."""
        prefixes = list(row.prefixes)
        may_share = row.cache_scope is not None and len(row.beams) == 1
        while may_share and (len(prefixes) + 1) * self._block_size < row.length:
            if not (prefix := self._blocks.find(self._key(row, prefixes))):
                break
            prefixes.append(prefix)
        return prefixes

    def _use_known_prefixes(self, row: Row) -> None:
        if row.length - row.computed > 1:
            for prefix in self._known_prefixes(row)[len(row.prefixes) :]:
                self._adopt(row, prefix)
            skipped = max(len(row.prefixes) * self._block_size - row.computed, 0)
            row.computed += skipped
            self._stats.cached_tokens += skipped

    def _publish(self, row: Row) -> None:
        """Makes the row's full blocks known, as long as it has only one beam's."""
        may_share = row.cache_scope is not None and len(row.block_tables) == 1
        while may_share and (len(row.prefixes) + 1) * self._block_size <= row.computed:
            key, block = self._key(row, row.prefixes), row.block_tables[0][len(row.prefixes)]
            outlives_request = not isinstance(key[1], int)
            self._adopt(row, self._blocks.publish(key, block, outlives_request))

    def _adopt(self, row: Row, prefix: Prefix) -> None:
        table, place = row.block_tables[0], slice(len(row.prefixes), len(row.prefixes) + 1)
        self._blocks.share(prefix.block)
        self._blocks.release(table[place])
        table[place] = [prefix.block]
        row.prefixes.append(prefix)


def _of_all_choices(row: Row, reply: Outputs) -> Outputs:
    """As in Triton's vLLM backend, an output has an element for each choice."""
    made = [choice.outputs(is_sent=True) for choice in row.choices]
    for name in reply.keys() & made[0].keys():
        values = [each[name].encode() if type(each[name]) is str else each[name] for each in made]
        reply[name] = np.array([values], reply[name].dtype)
    return reply
