"""When a request is sent again. The blocking and the asyncio client only do the sending."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tenacity

from .._spec.config import ModelConfig
from ._protocols import InferenceError

# The waits are partly random, so that callers do not all return together.
_WAITS = tenacity.wait_exponential(0.05, max=2) + tenacity.wait_random(0, 0.05)


class Retries:
    """
    Attributes:
        may_have_new_config: Whether the server has been away, or has refused a request, since the
            client read the model's config. The client then reads it again before it sends.
    """

    def __init__(self, count: int, retrying_class: Any) -> None:
        self._count, self._retrying_class = count, retrying_class
        self.may_have_new_config = True

    def attempts(self, is_safe: Callable[[], bool] = lambda: True) -> Any:
        """For `for` or `async for`. It goes on while the server is UNAVAILABLE."""

        def may_repeat(error: BaseException) -> bool:
            return isinstance(error, InferenceError) and error.code == "UNAVAILABLE" and is_safe()

        return self._retrying_class(
            retry=tenacity.retry_if_exception(may_repeat),
            stop=tenacity.stop_after_attempt(self._count + 1),
            wait=_WAITS,
            reraise=True,
        )

    def send(self, function: Callable[..., Any], *arguments: Any, is_safe: bool = True) -> Any:
        """The result of the function, or for a coroutine function an awaitable of it."""
        if is_safe and self._count:
            return self.attempts()(function, *arguments)
        return function(*arguments)


class Call:
    """One call of `infer`. It may have been cut or typed for a config which the server no longer
    has. So if it is refused, it is made once more, but only if the config has changed."""

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._config: ModelConfig | None = None
        self._refusal: InferenceError | None = None
        self._is_repeated = False

    def under(self, config: ModelConfig) -> ModelConfig:
        if self._refusal and config == self._config:
            raise self._refusal
        self._config, self._is_repeated = config, bool(self._refusal)
        return config

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows an error if the call should have another attempt."""
        try:
            yield
        except InferenceError as error:
            if self._refusal and not self._is_repeated:
                raise self._refusal from None  # The config is the same, or could not be read.
            self._retries.may_have_new_config |= error.code in ("INVALID_ARG", "UNAVAILABLE")
            if self._refusal or error.code != "INVALID_ARG":
                raise
            self._refusal = error
