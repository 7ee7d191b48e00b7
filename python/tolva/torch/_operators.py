"""What every family needs to be at home in PyTorch.

An operation is three layers, each skipped when it has nothing to do:

    a function marked `traceable`       hides the rest from torch.compile's bytecode tracer
    an autograd.Function, run by `apply`    backward, jvp and vmap
    an operator made by `operator`      what the compiler records, and tensor subclasses see
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tolva._arrays import imported
from tolva._arrays.dtypes import FLOATING, HALF_TYPES, KINDS, name_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_OLD_VMAP_LEVEL = 8
_library = torch.library.Library("tolva", "FRAGMENT")
# torch asks inspect where each operator was registered, which else spends 50 ms searching all modules.
inspect.modulesbyfile[__file__] = __name__


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            tensors += _tensors(argument)
        elif type(argument) is Tensor or isinstance(argument, Tensor):  # The first test is much the faster.
            tensors.append(argument)
    return tensors


def is_intercepted() -> bool:
    """Whether a transform, a dispatch mode or a tracer must see each operator."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def is_plain(*arguments: Any) -> bool:
    """Whether the core may work on the tensors' memory behind the dispatcher's back."""
    return _are_plain(_tensors(arguments))


def _are_plain(tensors: list[Tensor]) -> bool:
    if is_intercepted():
        return False
    try:
        for tensor in tensors:
            # Meta tensors, lazy zeros and empty tensors have a null pointer; wrappers have none, and raise.
            if type(tensor) not in PLAIN_TYPES:
                return False
            if not tensor.data_ptr() and (tensor.is_meta or tensor.numel() > 0):
                return False
    except RuntimeError:
        return False
    return True


def is_differentiated(*arguments: Any) -> bool:
    """Whether backward mode, forward mode or a torch.func transform follows any of the tensors."""
    return _are_differentiated(_tensors(arguments))


def _are_differentiated(tensors: list[Tensor]) -> bool:
    return torch._C._are_functorch_transforms_active() or _autograd_follows(tensors)


def _autograd_follows(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return True
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def is_distributed(*tensors: Any) -> bool:
    """Whether any is a DTensor. Their module is slow to import, and without it there are none."""
    module = imported("torch.distributed.tensor")
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


class _NoDerivative(torch.autograd.Function):
    """Runs an operator that autograd meets without its Function, as in an exported program."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *tensors: Tensor) -> Any:
        ctx.operator, results = name, run()
        return results if isinstance(results, Tensor) else tuple(results)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.operator}: the bare operator, as torch.export and torch.fx record it, has no derivative: "
            "differentiate the original function or module"
        )

    jvp = backward


def _guard_derivatives(overload: Any, run: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    """torch's default would leave the operator's share out of a gradient, with a warning at most."""

    def below() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    tensors = _tensors(arguments)
    if _autograd_follows(tensors):
        return _NoDerivative.apply(overload.name(), below, *tensors)
    # Compiled graphs come this way too, and a second dispatch would cost each call some 10 us.
    return run(*arguments) if _are_plain(tensors) else below()


def operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Registers tolva::<schema>, which has no derivative, and gives a function that calls it.

    `run` works on real tensors. `fake` gives empty results with the same shapes, types and strides.
    """
    name = schema.partition("(")[0]
    # The strides of a result may follow those of an input, so the compiler must leave them as traced.
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tolva::{name}", fake, lib=_library)
    overload = getattr(torch.ops.tolva, name).default
    _library.impl(name, functools.partial(_guard_derivatives, overload, run), "Autograd", with_keyset=True)

    def call(*arguments: Any) -> Any:
        return run(*arguments) if is_plain(*arguments) else overload(*arguments)

    return call


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply(*arguments)` for an autograd.Function with setup_context, without its overhead."""
    tensors = _tensors(arguments)
    plain = _are_plain(tensors)
    if not plain and any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        return _apply_under_old_vmap(function, arguments)
    if not _are_differentiated(tensors):
        return function.forward(*arguments)
    if not plain:
        return function.apply(*arguments)
    # Function.apply binds the arguments with inspect.signature on every call, and then does this.
    return super(torch.autograd.Function, function).apply(*arguments)


def _apply_under_old_vmap(function: Any, arguments: Sequence[Any]) -> Any:
    """`is_grads_batched` and `vectorize=True` use torch's first vmap, which ignores a Function's rule."""
    for level in range(_MAX_OLD_VMAP_LEVEL, 0, -1):
        # A tensor that is not mapped at this level gets the batch size given here, 0.
        lifted = [torch._remove_batch_dim(a, level, 0, 0) if isinstance(a, Tensor) else () for a in arguments]
        size = max(map(len, lifted))
        if size and not function.generate_vmap_rule:
            in_dims = tuple(0 if len(tensor) else None for tensor in lifted)
            inner = [tensor if len(tensor) else a for tensor, a in zip(lifted, arguments, strict=True)]
            results, dims = function.vmap(
                SimpleNamespace(batch_size=size, randomness="error"), in_dims, *inner
            )
            if isinstance(results, Tensor):
                return torch._add_batch_dim(results, dims, level)
            pairs = zip(
                results, dims if isinstance(dims, (tuple, list)) else [dims] * len(results), strict=True
            )
            return tuple(
                t if t is None or dim is None else torch._add_batch_dim(t, dim, level) for t, dim in pairs
            )
    return function.apply(*arguments)


@contextlib.contextmanager
def nested_forward_mode(saved: Iterable[Any]) -> Iterator[list[Any]]:
    """For the body of a Function's jvp: gives the saved tensors, and lets an outer jvp see the body.

    torch turns forward mode off there, which would make jacfwd(jacfwd(f)) zero without a word.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [tensor if tensor is None else forward_ad.unpack_dual(tensor).primal for tensor in saved]


def must_stay_unrounded(dtype: str, out: Tensor | None) -> bool:
    """Whether a result on its way to `out` must be held in float32, to be rounded once as the core does."""
    if dtype not in HALF_TYPES or out is None:
        return False
    target = name_of(out.dtype)
    return target != dtype and KINDS[target] >= FLOATING


def refuse_gradients_with_out(operation: str, *arguments: Any) -> None:
    if is_differentiated(*arguments):
        raise ValueError(f"{operation}: out= does not go with gradients or torch.func transforms")


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type.replace("meta", "cpu"), enabled=False)


def autocast(tensors: Sequence[Any], device: str) -> list[Any]:
    """The tensors as autocast would pass them to a matrix product. Other values are left alone."""
    kind = device.partition(":")[0]
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [
        t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    ]


def batch_first(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """For vmap rules: a view with the mapped axis first, repeated if the tensor is not mapped."""
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
