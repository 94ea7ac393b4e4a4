"""What the hosts share whose servers take a whole list of responses at the end."""

from .._engine.definition import Definition
from .._engine.inline import run_inline
from .._engine.loop import Engine
from .._engine.records import Outcome, Request, Server
from .._errors import ConfigError
from ._warm_up import warm_up


def plain_engine(definition: Definition, server: str) -> Engine:
    engine = Engine(definition, Server())
    options = engine.signature.options
    if options.scheduler != "inline" or options.keep_on_device:
        raise ConfigError(
            f"{server} takes all answers together and from the host, so it cannot use "
            'scheduler="preemptive" or keep_on_device. Remove the option'
        )
    warm_up(engine, definition.hooks)
    return engine


def answer(engine: Engine, requests: list[Request]) -> list[Outcome]:
    responses = run_inline(engine, requests)
    return [responses[request] for request in requests]
