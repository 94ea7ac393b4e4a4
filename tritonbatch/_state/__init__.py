"""State: rows that take several steps, and sequences of requests.

A model without state never enters this package. Start with store.py.
"""

from .._engine.definition import Definition
from .._engine.engine import Engine
from .padded import PaddedStore
from .sequences import Sequences
from .steps import Steps


def add_steps(definition: Definition, engine: Engine) -> tuple[Steps, Sequences | None]:
    make_store = definition.make_store
    store = make_store(engine) if make_store else PaddedStore(engine.signature, engine.device)
    sequences = Sequences(engine.signature) if engine.signature.config.sequences else None
    return Steps(engine, store, sequences), sequences
