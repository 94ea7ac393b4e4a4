"""Builds the engine for a model, with stepping only if the model has state."""

import functools

from .._engine.definition import Definition
from .._engine.engine import Engine
from .._engine.records import HostCapabilities, Log
from .._spec.declarations import State
from .._spec.signature import check_declarations


def has_steps(definition: Definition) -> bool:
    state = check_declarations(definition.state, State)
    return bool(state or getattr(definition.options, "until", None))


def build_engine(definition: Definition, host: HostCapabilities, log: Log | None = None) -> Engine:
    if not has_steps(definition):
        return Engine(definition, host, log)
    from .._state import add_steps

    return Engine(definition, host, log, functools.partial(add_steps, definition))
