"""`tb.unpadded`: decides for each call whether the network can leave out the padding."""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._current import current
from .packed_network import find_layers, shallow_copy
from .packing import UnsupportedError
from .padded_call import require_supported, run_without_padding, setting
from .self_check import Verdict, self_check

Module = TypeVar("Module", bound=nn.Module)

_log = logging.getLogger("tritonbatch")


def unpadded(net: Module) -> Module:
    """Returns a Hugging Face network that takes and returns the same padded tensors as `net`, and
    computes nothing for the padding.

        self.net = tb.unpadded(AutoModel.from_pretrained(NAME))

    Each real position gets the value that it has when its row runs alone. Padded positions hold
    finite values that mean nothing. Where an architecture or an argument is not supported, the
    original runs, and the reason is logged once.

    The result is of the class of `net` and shares its weights. `net` itself is not changed.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.unpadded got a {type(net).__name__}, expected a torch.nn.Module")
    if _is_wrapped(net):
        return net
    try:
        forward = _UnpaddedForward(net)
    except UnsupportedError as error:
        _warn(net, str(error))
        return net
    if problem := forward.verdict({}).problem:
        forward.warn_once(problem)
    wrapper = shallow_copy(net)
    vars(wrapper)["forward"] = forward
    return wrapper


def could_be_unpadded(module: nn.Module) -> bool:
    """Whether this is a Hugging Face network that is not wrapped, and on which `unpadded` works.

    It runs the network on a few short rows, and logs nothing.
    """
    try:
        return not _is_wrapped(module) and not _UnpaddedForward(module).verdict({}).problem
    except UnsupportedError:
        return False


def first_called(kind: type, work: Callable[[], object]) -> nn.Module | None:
    """Does the work, and returns the first module of this kind that it called."""
    called = []

    def note(module: nn.Module, _: object) -> None:
        if isinstance(module, kind):
            called.append(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        work()
    return called[0] if called else None


def _is_wrapped(module: nn.Module) -> bool:
    forward = inspect.unwrap(module.forward, stop=lambda each: isinstance(each, _UnpaddedForward))
    return isinstance(forward, _UnpaddedForward)


def _warn(net: nn.Module, reason: str) -> None:
    _log.warning("tb.unpadded: %s runs with its padding, because %s", type(net).__name__, reason)


class _UnpaddedForward:
    """The `forward` of a wrapped network."""

    def __init__(self, net: Any) -> None:
        # A process that has not imported this module holds no Hugging Face network.
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None or not isinstance(net, modeling.PreTrainedModel):
            raise UnsupportedError("it is not a model of the transformers library")
        if net.main_input_name != "input_ids" or net.config.is_encoder_decoder:
            raise UnsupportedError("it is neither a text encoder nor a text decoder")
        self._net = net
        self._layers = find_layers(net)
        self._weighted = next(each for each in self._layers.modules() if hasattr(each, "weight"))
        self._positional = [
            name
            for name, parameter in inspect.signature(net.forward).parameters.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._warnings: dict[str, object] = {}

    @property
    def __wrapped__(self) -> Any:
        """`generate` reads the signature of `forward`, which `inspect` finds through this."""
        return self._net.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        mask = arguments.get("attention_mask")
        # The network's own error is the best answer to surplus or repeated arguments.
        if mask is not None and len(arguments) == len(args) + len(kwargs):
            try:
                verdict = self._accept(arguments)
                if current.call:
                    current.call.skipped_padding = True  # The planner need not cut to avoid it.
                real = int(torch.count_nonzero(mask))
                if 0 < real < mask.numel():
                    return self._run(arguments, verdict)
                if real:  # With no padding, the network need not spend time on the mask either.
                    return self._net.forward(**arguments | {"attention_mask": None})
            except UnsupportedError as error:
                self.warn_once(str(error))
        return self._net.forward(*args, **kwargs)

    def verdict(self, arguments: dict[str, Any]) -> Verdict:
        """The self-check's result. It is repeated for a new device, type or kind of output."""
        weight = getattr(self._weighted, "weight", None)
        hidden_states = setting(self._net, arguments, "output_hidden_states") not in (None, False)
        key = (getattr(weight, "device", None), getattr(weight, "dtype", None), hidden_states)
        if key not in self._verdicts:
            self._verdicts[key] = self_check(self._net, hidden_states)
        return self._verdicts[key]

    def warn_once(self, reason: str) -> None:
        token = object()
        if self._warnings.setdefault(reason, token) is token:  # This is atomic among threads.
            _warn(self._net, reason)

    def _accept(self, arguments: dict[str, Any]) -> Verdict:
        """Raises `UnsupportedError` if this call has to compute its padding."""
        net = self._net
        if self._layers.training:
            raise UnsupportedError("it is in training mode. Call eval() on it")
        require_supported(arguments)
        if setting(net, arguments, "output_attentions"):
            raise UnsupportedError("the argument output_attentions is not supported")
        verdict = self.verdict(arguments)
        if verdict.problem:
            raise UnsupportedError(verdict.problem)
        if (
            verdict.makes_cache
            and setting(net, arguments, "return_dict") is False
            and setting(net, arguments, "output_hidden_states")
            and arguments.get("use_cache") is None
        ):
            raise UnsupportedError(
                "the hidden states follow the cache in its tuple. Pass use_cache=False"
            )
        return verdict

    def _run(self, arguments: dict[str, Any], verdict: Verdict) -> Any:
        net = self._net
        output = run_without_padding(net, arguments, verdict.token_outputs, verdict.makes_cache)
        return output.to_tuple() if setting(net, arguments, "return_dict") is False else output
