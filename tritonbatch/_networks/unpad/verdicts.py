"""Keeps the self-check's results for a text network, for as long as the network stays the same."""

import inspect
import itertools
import sys
from typing import Any

from torch import nn

from ..._log import log
from ..comparing import are_same
from ..copies import is_users_hook
from ..errors import UnsupportedError
from ..modes import modes
from ..tables import Tables
from ..twins import HOOK_TABLES, global_hooks
from .packed_network import Method
from .padded_call import setting
from .rotary import is_rotary
from .self_check import self_check

# A network whose attributes have changed more often than this keeps notes in them. It then keeps
# its padding, so that no further call waits for a self-check.
_MOST_CHANGES = 8
# The self-check sets the mode for itself, and transformers sets the other on first use.
_IGNORED = ("training", "_output_capturing_hooks_installed")


class _State:
    """The network at one time, and the results that hold for it.

    Attributes:
        parts: Its modules, and the hooks that the user has given them.
        settings: Its attributes and its config's.
    """

    def __init__(self, net: Any) -> None:
        modules = dict(net.named_modules())
        # The hooks of the network itself see only its padded arguments and outputs.
        tables = {
            path: [vars(m)[name] for name in HOOK_TABLES] for path, m in modules.items() if path
        }
        hooks = {
            path: [hook for table in each for hook in table.values() if is_users_hook(hook)]
            for path, each in tables.items()
        }
        attributes = [*(vars(m) for m in modules.values() if not is_rotary(m)), vars(net.config)]
        children = [vars(each)["_modules"] for each in modules.values()]
        self.tables = Tables(net)
        self.hooked_paths = [path for path, found in hooks.items() if found]
        self.parts = [*modules.values(), *itertools.chain(*hooks.values())]
        self.settings = [
            v for each in attributes for name, v in each.items() if name not in _IGNORED
        ]
        self.methods: dict[tuple[object, ...], Method | str] = {}
        self._part_views = [t.values() for t in (*children, *itertools.chain(*tables.values()))]
        self._setting_views = [each.values() for each in attributes]
        self._values = [_read(self._part_views), _read(self._setting_views)]

    def is_current(self) -> bool:
        """A quick look at every table, since each call has to ask."""
        if not are_same(_read(self._part_views), self._values[0]):
            return False
        return not self.packs() or are_same(_read(self._setting_views), self._values[1])

    def packs(self) -> bool:
        """Only then do settings matter. Otherwise the network gets the padded shapes it expects."""
        return any(isinstance(each, Method) and each.packs for each in self.methods.values())


def _read(views: list[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(views))


class Verdicts:
    """Raises `UnsupportedError` for a module that is no text network of transformers.

    Attributes:
        positional: The names of the arguments that `forward` takes by position.
        mixes_rows: Whether the last result keeps even rows with no padding apart.
    """

    def __init__(self, net: Any) -> None:
        # A process that has not imported this module holds no Hugging Face network.
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None or not isinstance(net, modeling.PreTrainedModel):
            raise UnsupportedError("it is not a model of the transformers library")
        parameters = inspect.signature(net.forward).parameters
        if net.main_input_name != "input_ids" or "decoder_input_ids" in parameters:
            raise UnsupportedError("it is neither a text encoder nor a text decoder")
        self.net = net
        self.positional = [n for n, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.mixes_rows = False
        self._state: _State | None = None
        self._changes = 0
        self._replacing_hooks: frozenset[int] = frozenset()
        self._reported: dict[str, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the network has other modules, so it makes a self-check of its own."""
        return vars(self) | {"_state": None}

    def tables(self, is_current: bool) -> Tables:
        return (self._state if is_current and self._state else self._current_state()).tables

    def method(self, arguments: dict[str, Any], reason: str = "") -> Method | str:
        """The result for the network as it now is, on its device, and for this kind of call. With a
        `reason`, it is one that keeps the padding."""
        state, weight = self._current_state(), next(self.net.parameters())
        if state.hooked_paths or any(map(is_users_hook, global_hooks())):
            reason = "a hook inside it expects the padded shape"
        elif self._changes > _MOST_CHANGES:
            reason = "its attributes keep changing"
        hidden_states = bool(setting(self.net, arguments, "output_hidden_states"))
        kind = (hidden_states, arguments.get("inputs_embeds") is not None, reason)
        key = (weight.device, weight.dtype, self._replacing_hooks, *kind)
        if key not in state.methods:
            if not state.packs():  # The settings may have changed unseen.
                methods, state = state.methods, _State(self.net)
                state.methods, self._state = methods, state
            method = state.methods[key] = self_check(self.net, *kind, self._replacing_hooks)
            self.mixes_rows = isinstance(method, Method) and method.mixes_rows
        return state.methods[key]

    def _current_state(self) -> _State:
        old = self._state
        if old and old.is_current():
            return old
        new = _State(self.net)
        if old and are_same(old.parts, new.parts):
            if are_same(old.settings, new.settings):
                new.methods = old.methods
            else:
                self._changes += 1
        self._state = new
        return new

    def hooked_paths(self) -> list[str]:
        return self._state.hooked_paths if self._state else []

    def add_replacing_hooks(self, ids: set[int]) -> bool:
        """Returns whether any of them is new."""
        is_new = not ids <= self._replacing_hooks
        self._replacing_hooks |= ids
        return is_new

    def decides_for(self, net: nn.Module) -> bool:
        """Whether the self-check has shown that the original `net` cannot be trusted on padding."""
        method = self.method({})
        return net is self.net or bool(isinstance(method, Method) and method.reason_to_run_apart)

    def report(self, method: Method | str) -> None:
        """Logs once why the network is slower than it could be."""
        if isinstance(method, str):
            text = f"runs with its padding, because {method}"
        elif method.reason_to_run_apart:
            rows = "its rows" if method.mixes_rows else "rows of different lengths"
            text = f"runs {rows} apart, because {method.reason_to_run_apart}"
        elif method.reason_for_padding:
            text = f"runs with its padding, because {method.reason_for_padding}"
        else:
            return
        token = object()  # `setdefault` is atomic among threads.
        if not modes.plain and self._reported.setdefault(text, token) is token:
            log.warning(f"tb.unpadded: {type(self.net).__name__} {text}")
