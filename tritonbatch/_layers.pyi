from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

# Each `object` here is a DLPack capsule of a dense FP32 tensor. See csrc/layers/program.hpp.

INSTRUCTION_SETS: tuple[str, ...]
HAS_FAST_BF16_DOTS: bool

_Place = tuple[int, int]
_Row = tuple[int, int, int, Sequence[int]]

class Program:
    def __init__(
        self, instruction_set: str, constants: ArrayLike, widths: Sequence[int]
    ) -> None: ...
    def add_instructions(self, table: ArrayLike) -> None: ...
    def add_products(
        self,
        products: Sequence[tuple[object, int, int, int, _Place, _Place, _Place | None, bool]],
    ) -> None: ...
    def add_attention(
        self,
        shape: tuple[int, int, int],
        scale: float,
        softcap: float,
        reach: tuple[int, int, int],
        query: _Place,
        result: _Place,
        key: _Place | None,
        value: _Place | None,
        layer: int,
        bias: int,
    ) -> None: ...
    def run(
        self,
        tokens: int,
        tensors: Sequence[object],
        rows: Sequence[_Row],
        source_rows: Sequence[_Row],
        cache: object | None,
        biases: Sequence[object],
        threads: int,
        seconds: float,
        pause: Callable[[], Any],
    ) -> None: ...

def to_tiles(images: object, tiles: object, threads: int) -> None: ...
def from_tiles(tiles: object, images: object, bias: object, floor: float, threads: int) -> None: ...
