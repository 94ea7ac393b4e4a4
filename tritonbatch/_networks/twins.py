"""Twins: modules that have the very attributes of another module, and differ in how they run.

A twin holds no state of its own. Its `__dict__` is its original's, so a weight, a hook, a setting
or a note that is written through either of them is seen by both.
"""

import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import fx, nn

from .modes import modes
from .pausing import pause, pausing, without_pause

Forward = Callable[..., Any]
# An operator stands in for the `forward` of a class, so it takes the module and then the arguments.
Operator = Callable[..., Any]

_SLOTS = ("_tb_original", "_tb_operator", "_tb_parts", "_tb_override", "_tb_pauses", "_tb_warm_up")
# torch.compile cannot see through a twin, and has no use for its operators. It gets the original.
_is_traced = torch.compiler.is_dynamo_compiling
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def twin_of(module: Any, operator: Operator | None, parts: dict[str, Any]) -> Any:
    """`parts` holds twins of the module's children. Each serves while its child stays in place."""
    original = original_of(module)
    twin = object.__new__(_twin_class(original.__class__))
    object.__setattr__(twin, "__dict__", vars(original))
    for name, value in zip(_SLOTS, (original, operator, parts, None, False, None), strict=True):
        object.__setattr__(twin, name, value)
    return twin


def twin_tree(net: nn.Module, operators: Mapping[nn.Module, Operator | None]) -> Any:
    """A twin of the network, in which each of these modules is a twin with its operator."""
    parts = {
        name: twin_tree(child, operators)
        for name, child in net._modules.items()
        if child is not None and is_open(child) and any(m in operators for m in child.modules())
    }
    return twin_of(net, operators.get(net), parts)


def overlay(module: Any, replacements: Mapping[str, Forward | None]) -> Any:
    """A twin for one call. The module at each path calls its replacement, if it has one, with its
    own `forward` and then the arguments. The modules above those run their class's `forward`."""
    below: dict[str, dict[str, Forward | None]] = {}
    for path, replacement in replacements.items():
        if path:
            name, _, rest = path.partition(".")
            below.setdefault(name, {})[rest] = replacement
    parts = dict(module._tb_parts) if isinstance(module, Twin) else {}
    children = module._modules
    parts |= {name: overlay(children[name], paths) for name, paths in below.items()}
    twin = twin_of(module, None, parts)
    twin._tb_pauses = isinstance(module, Twin) and module._tb_pauses
    if "" in replacements:
        forward = twin_of(module, None, parts).forward if below else module.forward
        replacement = replacements[""]
        twin._tb_override = functools.partial(replacement, forward) if replacement else forward
    return twin


def original_of(module: Any) -> Any:
    return module._tb_original if isinstance(module, Twin) else module


def class_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The operator that changes nothing."""
    return module.__class__.forward(module, *args, **kwargs)


def is_compiled(module: nn.Module) -> bool:
    compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return compiled or isinstance(module, torch.jit.ScriptModule)


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than `tb.interruptible` has replaced the class's `forward`."""
    if "forward" not in vars(module):
        return False
    forward = without_pause(vars(module)["forward"])
    is_own_method = getattr(forward, "__self__", None) is original_of(module)
    return not (is_own_method and forward.__func__ is module.__class__.forward)


def is_opaque(module: nn.Module) -> bool:
    """Whether a copy or a twin of the module would still run the original's parts."""
    return is_compiled(module) or has_own_forward(module) or isinstance(module, fx.GraphModule)


def is_open(module: nn.Module) -> bool:
    """Whether the module may get an operator. One that is a twin already keeps what it has."""
    return not (isinstance(module, Twin) or is_opaque(module))


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def global_hooks() -> list[Forward]:
    tables = nn.modules.module
    return [*tables._global_forward_pre_hooks.values(), *tables._global_forward_hooks.values()]


class _View(MutableMapping[Any, Any]):
    """A dictionary whose values are converted on their way out and on their way in."""

    def __init__(self, table: dict[Any, Any], read: Forward, write: Forward | None = None) -> None:
        self._table, self._read, self._write = table, read, write

    def __getitem__(self, key: Any) -> Any:
        return self._read(key, self._table[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table[key] = self._write(value) if self._write else value

    def __delitem__(self, key: Any) -> None:
        del self._table[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


def _runs_outside_graphs(operator: Operator | None) -> bool:
    return hasattr(operator, "runs_outside_graphs")


def _forward_of(operator: Operator, function: Forward) -> Forward:
    """The scheduler may pause a call before any operator. `generate` reads the signature of
    `forward`, which `inspect` finds in `__wrapped__`."""

    def forward(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_traced():
            pause()
            return operator(twin, *args, **kwargs)
        if _runs_outside_graphs(operator):
            return torch.compiler.disable(forward)(twin, *args, **kwargs)
        return function(twin._tb_original, *args, **kwargs)

    forward.__wrapped__ = function  # type: ignore[attr-defined]
    return forward


class _TwinForward:
    """A descriptor, since only that takes precedence over the `__dict__` that a twin shares."""

    def __get__(self, twin: Any, kind: Any) -> Any:
        if twin is None:
            return kind.__bases__[1].forward
        if twin._tb_override:
            return twin._tb_override
        is_patched = "forward" in twin.__dict__
        if is_patched and has_own_forward(twin):
            return twin.__dict__["forward"]
        function = type(twin._tb_original).forward
        if twin._tb_operator:
            function = _forward_of(twin._tb_operator, function)
        forward = types.MethodType(function, twin)
        return pausing(forward) if is_patched or twin._tb_pauses else forward

    def __set__(self, twin: Any, forward: Forward) -> None:
        twin.__dict__["forward"] = forward

    def __delete__(self, twin: Any) -> None:
        del twin.__dict__["forward"]


class Twin:
    """The first base of a twin's class. The second is the class of its original.

    Attributes:
        _tb_override: A whole `forward`, which only a twin for one call has.
        _tb_pauses: Whether `tb.interruptible` has marked the twin.
        _tb_warm_up: What compiles the network again, if `tb.optimized` has compiled it.
    """

    __slots__ = ()
    _tb_original: Any
    _tb_operator: Any
    _tb_parts: dict[str, Any]
    _tb_override: Forward | None
    _tb_pauses: bool
    _tb_warm_up: Any

    forward = _TwinForward()

    def __init_subclass__(cls) -> None:
        """The original's class must not hear of this subclass, as it may keep a register."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._tb_original)

    @property
    def _modules(self) -> Any:
        if _is_traced():
            return self._tb_original._modules
        return _View(self.__dict__["_modules"], self._tb_part, self._tb_stored)

    def _tb_part(self, name: str, child: Any) -> Any:
        twin = self._tb_parts.get(name)
        is_current = twin is not None and twin._tb_original is original_of(child)
        return twin if is_current and type(twin).__bases__[1] is child.__class__ else child

    def _tb_stored(self, value: Any) -> Any:
        """A child that is read and then assigned again must not become a twin in the original."""
        if isinstance(value, Twin):
            for name, part in self._tb_parts.items():
                if part is value:
                    child = self.__dict__["_modules"].get(name)
                    return child if original_of(child) is part._tb_original else part._tb_original
        return value

    def __getattr__(self, name: str) -> Any:
        if _is_traced():
            return getattr(self._tb_original, name)
        children = self.__dict__["_modules"]
        if name in children:
            return self._tb_part(name, children[name])
        if modes.lowered and (weight := self.__dict__["_parameters"].get(name)) is not None:
            return modes.lowered(weight)
        if type(self).__bases__[1] is not type(self._tb_original):  # It has been parametrized.
            return getattr(self._tb_original, name)
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SLOTS:
            object.__setattr__(self, name, value)
        else:
            setattr(self._tb_original, name, self._tb_stored(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._tb_original, name)

    def __eq__(self, other: object) -> bool:
        return bool(self._tb_original == original_of(other))

    def __hash__(self) -> int:
        return hash(self._tb_original)

    def __copy__(self) -> Any:
        return self._tb_like(copy.copy(self._tb_original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(0)
        return rebuild(*copy.deepcopy(arguments, memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuilt, (self._tb_original, self._tb_operator, self._tb_parts, self._tb_pauses)

    def _tb_like(self, module: nn.Module) -> Any:
        """A twin of a copy of the original, which runs as this twin does."""
        return _rebuilt(module, self._tb_operator, dict(self._tb_parts), self._tb_pauses)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            if _runs_outside_graphs(self._tb_operator):
                return torch.compiler.disable(self._call_impl)(*args, **kwargs)
            return self._tb_original(*args, **kwargs)
        state = self.__dict__
        is_hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
        if not is_hooked or state["_backward_hooks"] or global_hooks():
            return super()._call_impl(*args, **kwargs)  # type: ignore[misc]
        # torch would hand the twin to each hook, which may know its module by identity.
        caller = object.__new__(nn.Module)
        hooks = {name: _View(state[name], self._tb_hook) for name in HOOK_TABLES}
        vars(caller).update(state, forward=self.forward, **hooks)
        return caller._call_impl(*args, **kwargs)

    def _tb_hook(self, key: int, hook: Forward) -> Forward:
        def call(_: nn.Module, *arguments: Any) -> Any:
            result = hook(self._tb_original, *arguments)
            if result is not None and modes.replacing_hooks is not None:
                modes.replacing_hooks.add(key)
            return result

        return call


def _rebuilt(module: nn.Module, operator: Any, parts: dict[str, Any], pauses: bool) -> Any:
    twin = twin_of(module, operator, parts)
    twin._tb_pauses = pauses
    return twin


class _TwinClass(type):
    """Makes `type(twin) == nn.Linear` true, since much code picks its layers that way."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls.__bases__[1] is other

    def __hash__(cls) -> int:
        return hash(cls.__bases__[1])


@functools.cache
def _twin_class(kind: Any) -> Any:
    maker: Any = (
        _TwinClass if type(kind) is type else type("_TwinClass", (_TwinClass, type(kind)), {})
    )
    names = {"__slots__": _SLOTS, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return maker(kind.__name__, (Twin, kind), names)
