from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

class Fields:
    def __init__(self) -> None: ...
    def add(
        self,
        name: str,
        kind: str,
        dims: Sequence[int],
        pad: NDArray[Any],
        left: bool,
        mask: bool,
        lengths: bool,
        packed: bool,
        allowed: Sequence[int],
        bounds: tuple[float, float] | None,
        tie: int,
    ) -> None: ...
    def inspect(self, requests: list[Any]) -> list[tuple[int, tuple[int, ...]] | str]: ...
    def collate(
        self, requests: list[Any], max_bytes: int
    ) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]: ...

class Stage:
    def __init__(
        self,
        fields: Fields,
        requests: list[Any],
        max_bytes: int,
        device_type: int,
        least_saving: int,
    ) -> None: ...
    @property
    def sent_bytes(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...
    def tensors(self) -> list[tuple[int, list[int]]]: ...
    def shapes(self) -> list[NDArray[Any]]: ...
    def write(self, buffer: NDArray[Any], address: int) -> tuple[int, int, int, int] | None: ...

class Cutter:
    def __init__(
        self,
        inputs: Sequence[tuple[int, int, int, bool]],
        rows: float,
        elements: float,
        bytes: float,
        allowed_rows: Sequence[int],
        allowed_lengths: Sequence[int],
    ) -> None: ...
    def load(self, items: list[Any]) -> tuple[float, float, float, float, bool]: ...
    def cut(
        self,
        items: list[Any],
        cost: Sequence[float],
        most_elements: float,
        most_seconds: float,
    ) -> tuple[list[list[list[int]]], float]: ...

def survey(requests: list[Mapping[str, Any]]) -> tuple[tuple[str, str, tuple[int, ...]], ...]: ...
def split(
    array: NDArray[Any],
    shapes: NDArray[Any],
    left: bool,
    flat: bool,
    wanted: Sequence[bool] | None,
    borrow: bool,
) -> list[Any]: ...
def from_dlpack(capsule: Any, bfloat16: Any) -> NDArray[Any]: ...
def to_dlpack(array: NDArray[Any]) -> Any: ...
def drop_strides(capsule: Any) -> None: ...
def to_bytes(objects: NDArray[Any]) -> NDArray[Any]: ...
def copy_value(value: Any, copy_other: Callable[[Any], Any]) -> Any: ...
def measure_json(text: bytes) -> tuple[int, int]: ...
def simulate(blocks: int, count: int, axes: int, largest_bytes: int) -> None: ...
def set_threads(threads: int) -> None: ...
def serialise(value: Any) -> bytes: ...
