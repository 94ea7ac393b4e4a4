"""`tb.unpadded`: decides for each call whether the network can leave out the padding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..._log import log
from ..errors import UnsupportedError
from ..modes import modes
from ..twins import Twin, class_forward, is_opaque, original_of, twin_of
from .packed_network import Method
from .padded_call import require_supported, run_without_padding, setting, without_mask
from .self_check import agrees_with_last_row
from .varlen import autocast_type, for_ragged_shapes
from .verdicts import Verdicts

Module = TypeVar("Module", bound=nn.Module)


def unpadded(net: Module) -> Module:
    """Returns a Hugging Face network that takes and returns the same padded tensors as `net`, and
    computes nothing for the padding. `tb.optimized` includes it.

        self.net = tb.unpadded(AutoModel.from_pretrained(NAME))

    Each real position gets the value that it has when its row runs alone. Padded positions hold
    finite values that mean nothing. Where an architecture reads its padding, rows of different
    lengths run apart. The reason for any slower way is logged once.

    Positions are counted over a row's real tokens, unless you pass `position_ids`. On a GPU, each
    layer makes one call of torch's variable-length attention. Where torch has none, attention keeps
    its padding. A language model's logits keep their padded shape, and on the CPU the padded ones
    take no memory until they are written.

    The result is an instance of the class of `net` with the very same attributes, so a change to
    either is a change to both. `net` itself runs as it did before.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.unpadded got a {type(net).__name__}, expected a torch.nn.Module")
    if isinstance(net, Twin):
        return net
    try:
        if is_opaque(net):
            raise UnsupportedError("it is compiled, scripted or patched")
        verdicts = Verdicts(net)
    except UnsupportedError as error:
        log.warning(f"tb.unpadded: {type(net).__name__} runs with its padding, because {error}")
        return net
    verdicts.report(verdicts.method({}))
    twin: Module = twin_of(net, Unpadded(verdicts), {})
    return twin


def could_be_unpadded(module: nn.Module) -> bool:
    """Whether this is a Hugging Face network that is not wrapped, and on which `unpadded` works.

    It runs the network on a few short rows, and logs nothing.
    """
    try:
        method = None if isinstance(module, Twin) else Verdicts(module).method({})
    except UnsupportedError:
        return False
    return isinstance(method, Method) and method.packs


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
    return original_of(module) if isinstance(module, Twin) else None


class Unpadded:
    """The operator of a text network.

    Attributes:
        host_attention: Whether attention on the CPU uses the library's kernel.
        precision: The type of its matrix products, if that is not the type of its weights.
        least_saved_tokens: A call with less padding than this keeps it. On a GPU, the launches
            that pack the tokens may cost more than the padding would.
    """

    runs_outside_graphs = True  # Its steps depend on each mask, so no graph would fit.

    def __init__(
        self,
        verdicts: Verdicts,
        host_attention: bool = False,
        precision: torch.dtype | None = None,
        least_saved_tokens: int = 0,
    ) -> None:
        self.verdicts, self.host_attention, self.precision = verdicts, host_attention, precision
        self.least_saved_tokens = least_saved_tokens

    def __call__(self, net: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.verdicts.positional, args, strict=False)) | kwargs
        # The network's own error is the best answer to surplus or repeated arguments.
        if len(arguments) == len(args) + len(kwargs):
            mask = arguments.get("attention_mask")
            if mask is None and self.verdicts.mixes_rows:
                mask = arguments["attention_mask"] = _full_mask(arguments)
            if mask is not None:
                try:
                    method = self._accept(net, arguments)
                    with for_ragged_shapes(mask.device):
                        return self._run(net, arguments, method)
                except UnsupportedError as error:
                    self.verdicts.report(str(error))
            if not (_continues_a_text(arguments) or torch.jit.is_tracing()):
                self.verdicts.tables(False).check(arguments)
        return class_forward(net, *args, **kwargs)

    def _accept(self, net: Any, arguments: dict[str, Any]) -> Method:
        """Raises `UnsupportedError` if this call has to run as the original does."""
        if net.training:
            raise UnsupportedError("it is in training mode. Call eval() on it")
        require_supported(arguments)
        if setting(net, arguments, "output_attentions"):
            raise UnsupportedError("the argument output_attentions is not supported")
        method = self.verdicts.method(arguments)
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
        self.verdicts.report(method)
        method.host_attention = self.host_attention
        return method

    def _run(self, net: Any, arguments: dict[str, Any], method: Method) -> Any:
        mask = self.verdicts.tables(True).check(arguments)
        mask = arguments["attention_mask"].detach().float().cpu().numpy() if mask is None else mask
        if not (tokens := np.count_nonzero(mask)):
            return class_forward(net, **arguments)
        rows, width = mask.shape
        may_share = rows == 1 or (arguments.get("position_ids") is None and not method.mixes_rows)
        if tokens == mask.size and width <= method.shared_length and may_share:
            return class_forward(net, **without_mask(arguments) if method.packs else arguments)
        if method.packs and mask.size - tokens < self.least_saved_tokens:
            method = self.padded_method(arguments) or method
        if method.packs:
            output = self._run_packed(net, arguments, method, mask)
        else:
            output = self._run_unpacked(net, arguments, method, mask)
        return output.to_tuple() if setting(net, arguments, "return_dict") is False else output

    def padded_method(self, arguments: dict[str, Any]) -> Method | None:
        """The way to run one padded call, if the self-check finds that right."""
        method = self.verdicts.method(arguments, "that is faster")
        return method if isinstance(method, Method) and not method.reason_to_run_apart else None

    def _run_packed(self, net: Any, arguments: dict[str, Any], method: Method, mask: Any) -> Any:
        try:
            output = run_without_padding(net, arguments, method, mask)
        except UnsupportedError as error:  # These rows have shown what the self-check's did not.
            apart = replace(method, layers=(), token_wise={}, reason_to_run_apart=str(error))
            self.verdicts.report(apart)
            return run_without_padding(net, arguments, apart, mask)
        if method.checked_tokens < (tokens := np.count_nonzero(mask)) <= method.most_tokens:
            device = arguments["attention_mask"].device
            precision = autocast_type(device) or self.precision or net.dtype
            if not agrees_with_last_row(net, arguments, output, method, precision):
                method.most_tokens = method.checked_tokens
                log.warning(
                    f"tb.unpadded: {type(net).__name__} gives other answers when {tokens} tokens "
                    f"share a call, so it now takes {method.most_tokens} at a time"
                )
                output = run_without_padding(net, arguments, method, mask)
            elif np.count_nonzero(mask, 1).min() <= Method.checked_tokens:
                method.checked_tokens = tokens  # A long row would have had the same fault alone.
        return output

    def _run_unpacked(self, net: Any, arguments: dict[str, Any], method: Method, mask: Any) -> Any:
        """A hook that only looks is never given made-up input. One that replaces a value may read
        the padding, so from the call that shows it on, it is a part of the self-check."""
        before, replacing = modes.replacing_hooks, set[int]()
        modes.replacing_hooks = replacing
        try:
            output = run_without_padding(net, arguments, method, mask, self.verdicts.hooked_paths())
        finally:
            modes.replacing_hooks = before
        if method.reason_to_run_apart or not self.verdicts.add_replacing_hooks(replacing):
            return output
        method = self._accept(net, arguments)
        is_apart = method.reason_to_run_apart
        return run_without_padding(net, arguments, method, mask) if is_apart else output


def _continues_a_text(arguments: dict[str, Any]) -> bool:
    """Such a call gets a token that the network itself has chosen."""
    has_cache = any(arguments.get(name) is not None for name in ("past_key_values", "cache"))
    return has_cache and getattr(arguments.get("input_ids"), "shape", ())[1:] == (1,)


def _full_mask(arguments: dict[str, Any]) -> torch.Tensor | None:
    for name in ("input_ids", "inputs_embeds"):
        if isinstance(tokens := arguments.get(name), torch.Tensor) and tokens.ndim > 1:
            return tokens.new_ones(tokens.shape[:2], dtype=torch.long)
    return None
