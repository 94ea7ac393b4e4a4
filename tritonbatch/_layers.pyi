from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

def attend(
    query: NDArray[Any],
    key: NDArray[Any],
    value: NDArray[Any],
    output: NDArray[Any],
    offsets: Sequence[int],
    window: tuple[int, int],
    scale: float,
    threads: int,
    lanes: int = 16,
) -> None: ...
def attend_cached(
    query: NDArray[Any],
    keys: NDArray[Any],
    values: NDArray[Any],
    output: NDArray[Any],
    places: NDArray[Any],
    spans: NDArray[Any],
    bias: NDArray[Any] | None,
    scale: float,
    threads: int,
) -> None: ...
def strip_words(lanes: int) -> int: ...

# These take DLPack capsules.
def to_tiles(images: object, tiles: object, threads: int) -> None: ...
def from_tiles(tiles: object, images: object, bias: object, floor: float, threads: int) -> None: ...
def multiply_panels(
    values: object,
    panels: object,
    bias: object,
    shortcut: object,
    result: object,
    activation: str,
    groups: int,
    threads: int,
    lanes: int = 16,
) -> None: ...
