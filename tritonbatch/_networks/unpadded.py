"""`tb.unpadded`: decides for each call whether the network can leave out the padding."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._current import current
from .._log import log
from .copies import wrapper_of
from .packed_network import Method
from .packing import UnsupportedError
from .padded_call import require_supported, run_without_padding, setting, without_mask
from .self_check import agrees_with_last_row, self_check
from .varlen import autocast_type, for_ragged_shapes

Module = TypeVar("Module", bound=nn.Module)


def unpadded(net: Module) -> Module:
    """Returns a Hugging Face network that takes and returns the same padded tensors as `net`, and
    computes nothing for the padding. `tb.optimized` includes it.

        self.net = tb.unpadded(AutoModel.from_pretrained(NAME))

    Each real position gets the value that it has when its row runs alone. Padded positions hold
    finite values that mean nothing. Where an architecture or an argument is not supported, the
    original runs, and the reason is logged once.

    Positions are counted over a row's real tokens, unless you pass `position_ids`. On a GPU, each
    layer makes one call of torch's variable-length attention. Where torch has none, attention keeps
    its padding. A language model's logits keep their padded shape, and on the CPU the padded ones
    take no memory until they are written.

    The result is of the class of `net` and shares its weights. `net` itself is not changed.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.unpadded got a {type(net).__name__}, expected a torch.nn.Module")
    if wrapped_network(net) is not None:
        return net
    try:
        forward = UnpaddedForward(net)
    except UnsupportedError as error:
        _warn(net, str(error))
        return net
    if isinstance(problem := forward.method({}), str):
        forward.warn_once(problem)
    wrapper: Module = forward.wrapper()
    return wrapper


def could_be_unpadded(module: nn.Module) -> bool:
    """Whether this is a Hugging Face network that is not wrapped, and on which `unpadded` works.

    It runs the network on a few short rows, and logs nothing.
    """
    try:
        is_bare = wrapped_network(module) is None
        return is_bare and isinstance(UnpaddedForward(module).method({}), Method)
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


def wrapped_network(module: nn.Module) -> nn.Module | None:
    """The network that `tb.unpadded` or `tb.optimized` made this one of, if either did."""
    return getattr(_own_forward(module), "original", None)


def method_of(net: nn.Module) -> Method | str:
    """The self-check's result for any network. It cannot see into a wrapped one, which knows it."""
    is_bare = wrapped_network(net) is None
    return self_check(net, False, False) if is_bare else _own_forward(net).method({})


def _own_forward(module: nn.Module) -> Any:
    return inspect.unwrap(module.forward, stop=lambda each: hasattr(each, "original"))


def is_from_transformers(module: nn.Module) -> bool:
    # A process that has not imported this module holds no Hugging Face network.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _warn(net: nn.Module, reason: str) -> None:
    log.warning("tb.unpadded: %s runs with its padding, because %s", type(net).__name__, reason)


class UnpaddedForward:
    """The `forward` of a wrapped network.

    Attributes:
        original: The network that it wraps.
        host_attention: Whether attention on the CPU uses the library's kernel.
        precision: The type of its matrix products, if that is not the type of its weights.
    """

    def __init__(self, net: Any) -> None:
        if not is_from_transformers(net):
            raise UnsupportedError("it is not a model of the transformers library")
        parameters = inspect.signature(net.forward).parameters
        if net.main_input_name != "input_ids" or "decoder_input_ids" in parameters:
            raise UnsupportedError("it is neither a text encoder nor a text decoder")
        self.original = net
        self.host_attention = False
        self.precision: torch.dtype | None = None
        *_, self._weighted = (m for m in net.modules() if m._parameters.get("weight") is not None)
        self._positional = [
            name
            for name, parameter in parameters.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        self.methods: dict[tuple[object, ...], Method | str] = {}
        self._warnings: dict[str, object] = {}

    @property
    def __wrapped__(self) -> Any:
        """`generate` reads the signature of `forward`, which `inspect` finds through this."""
        return self.original.forward

    def wrapper(self) -> Any:
        return wrapper_of(self.original, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Its steps depend on each mask, so no graph would fit.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        mask = arguments.get("attention_mask")
        # The network's own error is the best answer to surplus or repeated arguments.
        if mask is not None and len(arguments) == len(args) + len(kwargs):
            try:
                method = self._accept(arguments)
                with for_ragged_shapes(mask.device):
                    return self._run(arguments, method)
            except UnsupportedError as error:
                self.warn_once(str(error))
        return self.original.forward(*args, **kwargs)

    def method(self, arguments: dict[str, Any]) -> Method | str:
        """The self-check's result. It is repeated for a new device, type or kind of call."""
        weight = self._weighted.weight
        hidden_states = bool(setting(self.original, arguments, "output_hidden_states"))
        embedded = arguments.get("inputs_embeds") is not None
        key = (weight.device, weight.dtype, hidden_states, embedded)
        if key not in self.methods:
            self.methods[key] = self_check(self.original, hidden_states, embedded)
        return self.methods[key]

    def warn_once(self, reason: str) -> None:
        if current.plain:  # The call is one of the library's own trials.
            return
        token = object()
        if self._warnings.setdefault(reason, token) is token:  # This is atomic among threads.
            _warn(self.original, reason)

    def _accept(self, arguments: dict[str, Any]) -> Method:
        """Raises `UnsupportedError` if this call has to compute its padding."""
        net = self.original
        if self._weighted.training:
            raise UnsupportedError("it is in training mode. Call eval() on it")
        require_supported(arguments)
        if setting(net, arguments, "output_attentions"):
            raise UnsupportedError("the argument output_attentions is not supported")
        method = self.method(arguments)
        if isinstance(method, str):
            raise UnsupportedError(method)
        if (
            method.makes_cache
            and setting(net, arguments, "return_dict") is False
            and setting(net, arguments, "output_hidden_states")
            and arguments.get("use_cache") is None
        ):
            raise UnsupportedError(
                "the hidden states follow the cache in its tuple. Pass use_cache=False"
            )
        method.host_attention = self.host_attention
        return method

    def _run(self, arguments: dict[str, Any], method: Method) -> Any:
        net, mask = self.original, arguments["attention_mask"]
        if current.call:  # The planner need not cut a batch to avoid padding that costs nothing.
            current.call.skipped_padding = method.packs_layers or mask.is_cpu
        tokens = int(torch.count_nonzero(mask))
        if not tokens:
            return net.forward(**arguments)
        rows, width = mask.shape
        shares_positions = rows == 1 or arguments.get("position_ids") is None
        if tokens == rows * width and width <= method.shared_length and shares_positions:
            return net.forward(**without_mask(arguments))

        output = run_without_padding(net, arguments, method)
        if method.checked_tokens < tokens <= method.most_tokens:
            precision = autocast_type(mask.device) or self.precision or self._weighted.weight.dtype
            if not agrees_with_last_row(net, arguments, output, method, precision):
                method.most_tokens = method.checked_tokens
                log.warning(
                    f"tb.unpadded: {type(net).__name__} gives other answers when {tokens} tokens "
                    f"share a call, so it now takes {method.most_tokens} at a time"
                )
                output = run_without_padding(net, arguments, method)
            elif mask.count_nonzero(1).min() <= Method.checked_tokens:
                method.checked_tokens = tokens  # A long row would have had the same fault alone.
        return output.to_tuple() if setting(net, arguments, "return_dict") is False else output
