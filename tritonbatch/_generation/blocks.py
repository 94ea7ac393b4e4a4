"""Lends out the blocks of the key-value cache, and remembers the prefixes that they hold."""

from collections import OrderedDict
from dataclasses import dataclass, field

BLOCK = 16  # The tokens in a block. Prompts share whole blocks only.


@dataclass(slots=True, eq=False)
class _Prefix:
    """A block whose tokens are known, with those of all the blocks before it."""

    key: "Key"
    block: int
    users: int = 1


Key = tuple[_Prefix | None, tuple[int, ...]]


@dataclass(slots=True)
class Lease:
    """One row's blocks, in order. The first are its `prefixes`, which other rows may read too."""

    blocks: list[int] = field(default_factory=list)
    prefixes: list[_Prefix] = field(default_factory=list)

    def next_key(self, tokens: list[int]) -> Key:
        first = len(self.prefixes) * BLOCK
        return self.prefixes[-1] if self.prefixes else None, tuple(tokens[first : first + BLOCK])


class Blocks:
    def __init__(self, count: int) -> None:
        # The last freed is used next, so that few are ever touched.
        self._free = list(reversed(range(count)))
        self._known: dict[Key, _Prefix] = {}
        self._unused: OrderedDict[_Prefix, None] = OrderedDict()  # The least recently used first.

    def extend(self, lease: Lease, tokens: int) -> None:
        while len(lease.blocks) * BLOCK < tokens:
            if not self._free:
                oldest, _ = self._unused.popitem(last=False)
                del self._known[oldest.key]
                self._free.append(oldest.block)
            lease.blocks.append(self._free.pop())

    def reuse(self, lease: Lease, tokens: list[int]) -> int:
        """Takes over the known blocks that the tokens go on with, and returns the tokens that
        the row's known blocks hold. The last token is always left, since its logits are needed."""
        while (len(lease.prefixes) + 1) * BLOCK < len(tokens):
            if not (prefix := self._known.get(lease.next_key(tokens))):
                break
            self._share(lease, prefix)
        return len(lease.prefixes) * BLOCK

    def publish(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Makes the row's full blocks known. If another row was first, its block is used."""
        while (len(lease.prefixes) + 1) * BLOCK <= computed:
            if prefix := self._known.get(key := lease.next_key(tokens)):
                self._share(lease, prefix)
            else:
                prefix = self._known[key] = _Prefix(key, lease.blocks[len(lease.prefixes)])
                lease.prefixes.append(prefix)

    def release(self, lease: Lease) -> None:
        self._free += lease.blocks[len(lease.prefixes) :]
        for prefix in reversed(lease.prefixes):  # So a prefix is evicted from its end.
            prefix.users -= 1
            if not prefix.users:
                self._unused[prefix] = None
        lease.blocks, lease.prefixes = [], []

    def _share(self, lease: Lease, prefix: _Prefix) -> None:
        place = slice(len(lease.prefixes), len(lease.prefixes) + 1)
        self._free += lease.blocks[place]
        lease.blocks[place] = [prefix.block]
        lease.prefixes.append(prefix)
        prefix.users += 1
        self._unused.pop(prefix, None)
