"""What the hosts share whose servers take a whole list of responses at the end."""

from .._engine.definition import Definition
from .._engine.inline import Inline
from .._engine.records import HostCapabilities, Reply
from .._errors import ConfigError
from .._schedule.records import Request
from ._engines import build_engine
from ._warm_up import warm_up


class PlainInstance:
    def __init__(self, definition: Definition, server: str) -> None:
        self.engine = build_engine(definition, HostCapabilities())
        options = self.engine.signature.options
        if options.scheduler == "preemptive" or options.keep_on_device:
            raise ConfigError(
                f"{server} takes all answers together and from the host, so it cannot use "
                'scheduler="preemptive" or keep_on_device. Remove the option'
            )
        warm_up(self.engine, definition.hooks)
        self._inline = Inline(self.engine)

    def answer(self, requests: list[Request]) -> list[Reply]:
        replies = self._inline.answer(requests)
        return [replies[request] for request in requests]
