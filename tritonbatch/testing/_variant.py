"""Runs a loaded model under other declarations, by giving it a second instance for a while."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._engine.engine import Engine
from .._schedule.records import Rows
from .._spec.declarations import Input
from .._tensors.batch import Batch
from ..hosts._triton.instance import Instance
from ._local import LocalModel

_UNCUT = {"plan": "single", "max_elements": str(2**62), "max_retries": "0"}


def _holder(model: LocalModel) -> tuple[Any, str] | None:
    """Where the instance is kept: in a `tb.Model`, or in a `tb.Batcher` that the model holds."""
    for owner in (model.model, *vars(model.model).values()):
        for name in ("_tritonbatch", "_instance"):
            if isinstance(getattr(owner, "__dict__", {}).get(name), Instance):
                return owner, name
    return None


def find_instance(model: LocalModel) -> Instance | None:
    holder = _holder(model)
    return getattr(*holder) if holder else None


@contextlib.contextmanager
def _replaced(model: LocalModel, settings: Mapping[str, str], **changes: Any) -> Iterator[Instance]:
    holder = _holder(model)
    assert holder
    original: Instance = getattr(*holder)
    config = original.definition.config
    config = dataclasses.replace(
        config, parameters={**config.parameters, **settings, "metrics": "false"}
    )
    variant = Instance(
        dataclasses.replace(original.definition, config=config, **changes), original.args, "inline"
    )
    setattr(*holder, variant)
    kept, model._whole_lists = model._whole_lists, bool(variant.engine.signature.options.join)
    try:
        yield variant
    finally:
        setattr(*holder, original)
        variant.stop()
        model._whole_lists = kept


@contextlib.contextmanager
def in_one_call(
    model: LocalModel, inputs: Mapping[str, Input], watch: Callable[[Batch], None], **settings: str
) -> Iterator[Engine]:
    """Pads all that it can into one call, with no retries and with some declarations and options
    replaced. `watch` sees each batch before the model does."""
    instance = find_instance(model)
    assert instance
    hooks = instance.definition.hooks

    def predict(batch: Batch) -> Any:
        watch(batch)
        return hooks.predict(batch)

    inputs = {**(instance.definition.inputs or {}), **inputs}
    watched = dataclasses.replace(hooks, predict=predict)
    with _replaced(model, _UNCUT | settings, hooks=watched, inputs=inputs) as variant:
        yield variant.engine


def stagger(model: LocalModel) -> None:
    """Within `in_one_call`, lets only one new row start at every second step."""
    instance = find_instance(model)
    assert instance and instance.engine.steps
    steps: Any = instance.engine.steps
    next_step, turns = steps.next_step, itertools.count()

    def start_late(lines: list[list[Rows]], paused: Any) -> Any:
        running = [rows for line in lines for rows in line if rows.slot.is_running]
        new = [rows for line in lines for rows in line if not rows.slot.is_running]
        return next_step([running + new[: not running or next(turns) % 2]], paused)

    steps.next_step = start_late
