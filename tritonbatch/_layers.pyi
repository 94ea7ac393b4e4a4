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
def to_tiles(images: NDArray[Any], tiles: NDArray[Any], threads: int) -> None: ...
def from_tiles(
    tiles: NDArray[Any], images: NDArray[Any], bias: NDArray[Any], floor: float, threads: int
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
def multiply_panels(
    values: NDArray[Any],
    panels: NDArray[Any],
    bias: NDArray[Any] | None,
    shortcut: NDArray[Any] | None,
    result: NDArray[Any],
    activation: str,
    groups: int,
    threads: int,
    lanes: int = 16,
) -> None: ...
