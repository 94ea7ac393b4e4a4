"""Lends out the blocks of the key-value cache, and remembers the prefixes that they hold."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

BLOCK = (
    16  # The tokens in a block, unless a GPU's kernel needs more. Prompts share whole blocks only.
)


@dataclass(slots=True, eq=False)
class Prefix:
    """A block whose tokens are known, with those of all the blocks before it."""

    key: "Key"
    block: int
    outlives_request: bool


# The prefix before the block, who may share the block, and its tokens.
Key = tuple[Prefix | None, Hashable, tuple[int, ...]]


class BlockPool:
    """A block is free when it has no users. Its prefix can be found until it is lent again."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.users = [0] * count
        # The last one freed is lent next, so that few pages of the cache are ever touched.
        self._spare = dict.fromkeys(reversed(range(count)))
        # These hold prefixes that later requests may want. The least recently used is lent first.
        self._worth_keeping: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Key, Prefix] = {}
        self._by_block: dict[int, Prefix] = {}

    @property
    def free_count(self) -> int:
        return len(self._spare) + len(self._worth_keeping)

    def take(self) -> int:
        block, _ = self._spare.popitem() if self._spare else self._worth_keeping.popitem(last=False)
        if prefix := self._by_block.pop(block, None):
            del self._by_key[prefix.key]
        self.users[block] = 1
        return block

    def share(self, block: int) -> int:
        self._spare.pop(block, None)
        self._worth_keeping.pop(block, None)
        self.users[block] += 1
        return block

    def release(self, block_table: list[int]) -> None:
        for block in reversed(block_table):  # A prefix is then lost from its end.
            self.users[block] -= 1
            if not self.users[block]:
                prefix = self._by_block.get(block)
                free = self._worth_keeping if prefix and prefix.outlives_request else self._spare
                free[block] = None

    def find(self, key: Key) -> Prefix | None:
        return self._by_key.get(key)

    def publish(self, key: Key, block: int, outlives_request: bool) -> Prefix:
        """Makes a full block known. If another row was first, its prefix is returned."""
        if key not in self._by_key:
            self._by_key[key] = self._by_block[block] = Prefix(key, block, outlives_request)
        return self._by_key[key]
