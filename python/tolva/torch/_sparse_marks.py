"""The tensors of a sparse layer, which carry the mark of its pattern through copies and arithmetic.

A whole copy of values brings their pattern along, and any other write that joins two patterns is refused. The
kernels read an inspected copy of the indices, which stands for the buffers as long as the two are equal.
"""

import collections
import copy
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tolva._arrays import imported, is_compiling
from tolva.sparse._pattern import Pattern
from tolva.torch._sparse_calls import (
    ALIASES,
    ARITHMETIC,
    CASTS,
    COPIES,
    FOLLOWED,
    JOINS,
    RESHAPES,
    SUMS,
    VIEWS,
    known_name_of,
    name_of,
)
from tolva.torch._sparse_origins import MIXED, Origin, are_one_pattern, belongs_to, distinct
from tolva.torch._sparse_saved import parameter_or_itself
from tolva.torch._sparse_spans import Spans, folded, mixes_patterns, origins_in, overlaid, shifted, window
from tolva.torch._sparse_writes import is_untouched, vouch_for, watch
from tolva.torch._tracers import is_recorded, keep_from_compiler, never_compiled, unobserved, unwrapped

_OVERWRITTEN = (
    "another pattern was written into this layer's state_dict or buffers. After loading in place, pass it "
    "to load_state_dict; when averaging a state_dict, leave out the integer tensors"
)

#: The attributes that are not a user's, and mean nothing in another process.
_MARKS = {
    "origins",
    "spans",
    "aliased",
    "_is_param",
    "origin",
    "role",
    "is_live",
    "is_beside",
    "accepted_version",
}
_CHECKING = threading.Lock()
#: Whether torch.compile keeps the attributes of a subclass that is made in its graph.
_COMPILER_KEEPS_MARKS = torch.__version__ >= (2, 11)


class _Trace:
    """The mark of an ordinary tensor to which values were added. It does not spread, and is not stored.

    Such a tensor may be a sum of values. Or it is a gradient with weight decay, of which an optimizer may
    keep copies for good.
    """

    def __init__(self, spans: Spans) -> None:
        self.spans = spans

    def __reduce__(self) -> Any:
        return collections.OrderedDict, ()  # One of the few classes that `weights_only` allows.


class Marked(Tensor):
    """Remembers through copies and arithmetic which patterns it came from."""

    origins: tuple[Origin, ...] = ()
    #: Where each of them is, if the tensor was joined from several.
    spans: Spans = ()
    #: The tensor whose `data`, `detach()` or view this is.
    aliased: "Marked | None" = None

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """For code that remakes a parameter by calling its class."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.autograd.grad and (edges := _as_edges(*args, **kwargs)):
            return function(args[0], edges, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if is_compiling():
                return _call_in_graph(function, args, kwargs or {})
            return _call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        ordinary = self._ordinary(plain(self))
        vars(ordinary).update({name: value for name, value in vars(self).items() if name not in _MARKS})
        return ordinary.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            twin = memo[id(self)] = self._ordinary(plain(self).clone())
            mark(twin, self.origins, self.spans)
            return twin
        if not self.is_leaf:
            return copy.deepcopy(unmarked(self), memo)  # torch refuses it.
        with torch.no_grad():
            twin = self.clone()
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin.requires_grad_(self.requires_grad)

    def _ordinary(self, data: Tensor) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(data, self.requires_grad)
        return data.requires_grad_(self.requires_grad)


keep_from_compiler(Marked.__torch_function__.__code__)


class PatternBuffer(Marked):
    """One of a layer's buffers, a copy of one, or a stack of equal ones."""

    origin: Origin
    role: str
    #: Whether its memory is the layer's own.
    is_live: bool
    #: Whether it is on the device of the inspected pattern.
    is_beside: bool
    accepted_version: int | None = None

    def accept(self) -> None:
        # The watch is shared with every buffer over this memory, so it must be true for all.
        if are_one_pattern(_origins(vouch_for(self))):
            watch(self)
        self.accepted_version = None if self.is_inference() else self._version

    def is_intact(self) -> bool:
        """Whether it holds what was inspected. The two are compared only if a write may have come."""
        self.origin.refuse_if_mixed()
        if is_untouched(self):
            return True
        expected = self.origin.contents[self.role]
        with _CHECKING, unobserved():
            self.is_beside = self.device == expected.device
            if self.is_meta or self.shape[-1:] != expected.shape:
                is_equal = False
            elif self.is_cuda and torch.cuda.is_current_stream_capturing():  # It cannot wait for the GPU.
                is_equal = self.accepted_version is not None and self.accepted_version == self._version
            else:
                is_equal = self.equal(expected.to(self.device).expand_as(self))
                if is_equal := is_equal or (self.role == "format" and belongs_to(self, self.origin.pattern)):
                    self.accept()
        if self.is_live and not is_equal:
            raise ValueError(f"{self.origin.layer_name}: {_OVERWRITTEN}")
        return is_equal


@functools.cache
def _prepare_compiler() -> None:
    """It is slow to import, so this waits for the first layer."""
    if torch.__version__ < (2, 8):  # It takes only listed subclasses.
        importlib.import_module("torch._dynamo").config.traceable_tensor_subclasses.update(
            [Marked, PatternBuffer]
        )
    # It shows a subclass only listed functions, and keeps a copy of the list. Averages are made of these.
    on_each = [getattr(torch, f"_foreach_{name}{end}", None) for name in ARITHMETIC for end in ("", "_")]
    on_each = [torch._foreach_copy_, *filter(None, on_each)]
    torch.overrides.get_overridable_functions()[torch].extend(on_each)
    if listed := getattr(imported("torch._dynamo.variables.torch"), "get_overridable_functions", None):
        listed().update(on_each)


def live_buffer(
    origin: Origin, name: str, present: Tensor | None, shared: Tensor | None = None
) -> PatternBuffer:
    """The present one keeps its identity and gets new memory, or that of `shared`, as the values do."""
    _prepare_compiler()
    own = origin.contents[name]
    if shared is not None and (
        shared.is_inference() or (shared.device, shared.dtype) != (own.device, own.dtype)
    ):
        shared = None
    with torch.inference_mode(False), unobserved():  # An inference tensor has no version.
        buffer = _buffer(own.clone() if shared is None else shared, origin, name, True)
        if shared is not None:
            vouch_for(shared)
        if isinstance(present, PatternBuffer) and present.is_live:
            present.data = buffer
            present.__dict__.update(buffer.__dict__)
            buffer = present
        buffer.accept()
    if name == "format":
        origin.header = weakref.ref(buffer)
    return buffer


def mark(parameter: Any, origins: tuple[Origin, ...], spans: Spans = ()) -> None:
    """Parameters of other classes, such as sharded ones, are left to the check of the buffers."""
    if type(parameter) in (nn.Parameter, Marked):
        parameter.__class__ = Marked
        parameter._is_param, parameter.aliased = True, None
        parameter.origins, parameter.spans = origins, spans


def plain(tensor: Tensor) -> Tensor:
    """The same memory in an ordinary tensor, without gradients."""
    if not isinstance(tensor, Marked):
        return tensor.detach()
    with unobserved():
        alias = tensor.detach()
        if isinstance(tensor, PatternBuffer):
            vouch_for(alias)
    return alias


def unmarked(tensor: Tensor) -> Tensor:
    """The same for a computation: gradients pass, and a recorded graph still knows its input."""
    if not isinstance(tensor, Marked) or is_recorded(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(tensor, Tensor)


@never_compiled
def inspected_pattern(indices: Tensor, indptr: Tensor, values: Tensor | None = None) -> Pattern | None:
    """The inspected pattern that two buffers stand for, which the values must belong to.

    Other tensors must be read as they are.
    """
    if type(indices) is not PatternBuffer or type(indptr) is not PatternBuffer:
        indices, indptr = unwrapped(indices), unwrapped(indptr)
        if type(indices) is not PatternBuffer or type(indptr) is not PatternBuffer:
            return None
    origin = indices.origin
    if not (origin is indptr.origin and indices.is_intact() and indptr.is_intact() and indices.is_beside):
        return None
    if indices.is_live and (header := origin.header()) is not None and header.origin is origin:
        header.is_intact()
    if values is not None:
        check_values(values if type(values) is Marked else unwrapped(values), origin)
    return None if is_recorded(indices) else origin.pattern


def origins_of(values: Tensor) -> tuple[Origin, ...]:
    return values.origins if isinstance(values, Marked) else origins_in(_spans(values))


def check_values(values: Tensor, origin: Origin) -> None:
    for other in origins_of(values):
        if other.fingerprint != origin.fingerprint:
            raise ValueError(
                f"{origin.layer_name}: weight_values were made for another pattern than this layer's"
            )


def _as_edges(outputs: Any, inputs: Any, **options: Any) -> list[Any] | None:
    """Inputs of torch.autograd.grad that are no subclass, or its whole pass would run with subclasses off."""
    marked = [x for x in inputs if isinstance(x, Marked)]
    if is_compiling() or options.get("materialize_grads") or any(isinstance(x, Marked) for x in outputs):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if all(x.requires_grad for x in marked):
            return [torch.autograd.graph.get_gradient_edge(x) if isinstance(x, Marked) else x for x in inputs]
    return None


def _for_operator(operator: Any, given: Sequence[Any]) -> list[Any]:
    """The arguments for an operator of a compiled or exported program, whose modes take no subclasses."""
    values = list(given)
    for place, value in enumerate(values):
        if isinstance(value, list):  # In torch 2.6, a graph passes a subclass.
            values[place] = _for_operator(operator, value)
        elif type(value) is PatternBuffer and value.role == "indices" and operator.namespace == "tolva":
            data = given[place - 1] if place > 0 and type(given[place - 1]) is Marked else None
            if pattern := inspected_pattern(value, values[place + 1], data):
                stack = value.shape[:-1]
                values[place : place + 2] = [x.expand(*stack, -1) if stack else x for x in pattern[:2]]
            else:
                values[place] = unmarked(value)
        elif isinstance(value, Marked):
            values[place] = unmarked(value)
    return values


def _buffer(tensor: Tensor, origin: Origin, role: str, is_live: bool) -> PatternBuffer:
    buffer = Tensor._make_subclass(PatternBuffer, tensor)
    buffer.origins, buffer.origin, buffer.role, buffer.is_live = (origin,), origin, role, is_live
    buffer.is_beside = tensor.device == origin.pattern.indptr.device
    vouch_for(buffer)
    return buffer


def _origins(arguments: Iterable[Any]) -> tuple[Origin, ...]:
    return distinct([origin for x in arguments if isinstance(x, Marked) for origin in x.origins])


def _spans(argument: Any) -> Spans:
    argument = parameter_or_itself(argument)
    if isinstance(argument, Marked):
        return argument.spans or (((0, argument.numel(), argument.origins),) if argument.origins else ())
    if isinstance(argument, Tensor) and isinstance(trace := getattr(argument, "tolva_trace", None), _Trace):
        return trace.spans
    return ()


def _blended(arguments: Sequence[Any], size: int) -> Spans:
    """The spans of an element-wise result of that size."""
    layers = []
    for argument in arguments:
        if spans := _spans(argument):
            layers.append(spans if argument.numel() == size else ((0, size, origins_in(spans)),))
    if len(layers) == 1:
        return layers[0]
    if all(len(layer) == 1 and layer[0][:2] == (0, size) for layer in layers):
        return ((0, size, origins_in(tuple([layer[0] for layer in layers]))),) if layers else ()
    return overlaid(layers)


def _as_method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _call_in_graph(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What torch.compile reads. After a break in its graph, the function goes through `_call`."""
    name = name_of(function)
    # It can neither bind nor enter a method that is written in Python, such as `norm`.
    if isinstance(function, FunctionType):
        if function.__module__ == "torch._tensor":
            function = _as_method(function.__name__)
    elif getattr(function, "__name__", "") == "__get__" and isinstance(function.__self__, FunctionType):
        return getattr(args[0], function.__self__.__name__)
    if name.removeprefix("_foreach_") in FOLLOWED or name[-1:] == "_" or "out" in kwargs:
        if _COMPILER_KEEPS_MARKS:
            return _follow(function, name, args, kwargs)
        if _passes_on_marks(name, [*args, *kwargs.values()]):
            torch._dynamo.graph_break()
    return function(*args, **kwargs)


def _passes_on_marks(name: str, given: Sequence[Any]) -> bool:
    """A guess for older compilers, which take marked parameters for ordinary ones."""
    groups = [each if isinstance(each, (list, tuple)) else [each] for each in given]
    marked = [any(isinstance(x, (Marked, nn.Parameter)) for x in group) for group in groups]
    if name[-1:] == "_":
        return any(marked[1:])
    has_ordinary = any(type(x) is Tensor and x.ndim > 0 for group in groups for x in group)
    return sum(marked) > 1 or name in JOINS or not has_ordinary


@never_compiled
def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, torch._ops.OpOverload):
        return function(*_for_operator(function, args), **kwargs)
    return _follow(function, known_name_of(function), args, kwargs)


def _follow(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not name or not args:
        return function(*args, **kwargs)
    if name.startswith("_foreach_"):
        return _call_on_each(function, name.removeprefix("_foreach_"), args, kwargs)
    first, given = args[0], (*args, *[value for key, value in kwargs.items() if key != "out"])
    if name == "data_" and type(first) is PatternBuffer and isinstance(args[1], Tensor):
        args = first, args[1].clone()  # The watch on the other's memory says nothing about this pattern.
    elif name == "setitem_" and type(first) is Marked and first.spans:
        part = _viewed("getitem", first, first[args[1]])
        _admit(name, part if isinstance(part, Marked) else first, given[2:])
    elif name[-1] == "_" and not _admit(name, first, given[1:]):
        return first
    if (out := kwargs.get("out")) is not None:
        _admit("out_", out, given)
    result = function(*args, **kwargs)
    if isinstance(result, Tensor) and (out is not None or name[-1] == "_"):
        return first if out is None else out  # To the compiler the result is another, ordinary tensor.
    if (
        name == "stack"
        and not is_compiling()
        and all(type(x) is PatternBuffer and x.is_intact() for x in first)
    ):
        return _copy_of(first[0], result) if are_one_pattern(_origins(first)) else result
    if name in JOINS:
        return _joined(name, first, given[1] if len(given) > 1 else 0, result)
    return _marked(name, result, given)


def _call_on_each(
    function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Each position of the lists is a call of its own."""
    lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (list, tuple))]
    if len({len(each) for each in lists}) != 1:
        return function(*args, **kwargs)
    rows = list(zip(*lists, strict=True))
    if name[-1] != "_":
        return tuple(_marked(name, x, row) for x, row in zip(function(*args, **kwargs), rows, strict=True))
    kept = [index for index, row in enumerate(rows) if _admit(name, row[0], row[1:])]
    if len(kept) == len(rows):
        return function(*args, **kwargs)
    if kept:
        function(
            *([arg[i] for i in kept] if isinstance(arg, (list, tuple)) else arg for arg in args), **kwargs
        )
    return args[0]


def _marked(name: str, result: Any, given: Sequence[Any]) -> Any:
    """The result of a function, with the marks of its arguments if it is a copy or a blend of them."""
    if name not in FOLLOWED:
        return result
    first = given[0]
    if name in VIEWS or name in RESHAPES:
        if type(first) is not Marked:
            return result
        if isinstance(result, tuple):
            return tuple([_viewed(name, first, part) for part in result])
        return _viewed(name, first, result)
    if name in SUMS:
        return _summed(result[0] if isinstance(result, tuple) else result, given, result)
    if not _is_new(result, given):
        return result
    if name in COPIES and type(first) is PatternBuffer and result.dtype == first.dtype:
        if is_compiling():
            return result
        if name not in ALIASES:
            return _copy_of(first, result)
        alias = _buffer(result, first.origin, first.role, first.is_live)
        alias.accepted_version = first.accepted_version
        return alias
    sources = given[:1] if name in CASTS else given
    spans = _blended(sources, result.numel())
    if any(_is_ordinary(x) and x.shape == result.shape for x in sources) and not mixes_patterns(spans):
        return _traced(result, spans)
    is_joined = any(isinstance(x, Marked) and len(x.spans) > 0 for x in sources)
    return _with_marks(result, spans, is_joined, first if name in ALIASES else None)


def _is_ordinary(argument: Any) -> bool:
    return isinstance(argument, Tensor) and not isinstance(argument, Marked)


def _is_new(result: Any, given: Sequence[Any]) -> bool:
    """Whether it is an ordinary tensor that is free to take a mark."""
    if type(result) is not Tensor:
        return False
    return is_compiling() or (result is unwrapped(result) and not any(result is x for x in given))


def _with_marks(result: Tensor, spans: Spans, is_joined: bool, aliased: Any = None) -> Tensor:
    if not spans:
        return result
    marked: Any = result
    if not is_compiling():
        marked.__class__ = Marked
    else:
        # The compiler cannot give another class to an attribute of an input, such as `data`.
        marked = (result if aliased is None else result.view_as(result)).as_subclass(Marked)
    marked.origins, marked.spans = origins_in(spans), spans if is_joined else ()
    marked.aliased = _owner(aliased) if isinstance(aliased, Marked) else None
    return marked


def _traced(tensor: Any, spans: Spans) -> Tensor:
    if spans:
        tensor.tolva_trace = _Trace(spans)
    return tensor


def _viewed(name: str, whole: Marked, part: Any) -> Any:
    """A selection by tensors puts the values in an order of the caller's own, and has no mark."""
    if not _is_new(part, [whole]) or part.dtype != whole.dtype or part.ndim == 0:
        return part
    if name in RESHAPES:
        return _with_marks(part, _spans(whole), len(whole.spans) > 0, whole)
    if not (part._base is not None if is_compiling() else torch._C._is_alias_of(whole, part)):
        return part
    if is_compiling() or not (whole.spans and whole.is_contiguous()):  # The compiler gives no offsets.
        return _with_marks(part, ((0, part.numel(), whole.origins),), len(whole.spans) > 0, whole)
    length = 1 + sum([(extent - 1) * step for extent, step in zip(part.shape, part.stride(), strict=True)])
    spans = window(whole.spans, int(part.storage_offset() - whole.storage_offset()), length)
    if spans and not part.is_contiguous():
        spans = ((0, part.numel(), origins_in(spans)),)
    return _with_marks(part, spans, True, whole)


def _joined(name: str, parts: Sequence[Any], axis: Any, result: Any) -> Any:
    if not _is_new(result, parts):
        return result
    spans: Spans = ()
    offset = 0
    for part in parts:
        spans += shifted(_spans(part), offset) if type(part) is Marked else ()
        offset += part.numel()
    is_in_order = result.ndim == 1 or (name != "hstack" and axis in (0, -result.ndim))
    return _with_marks(result, spans if is_in_order or not spans else ((0, offset, origins_in(spans)),), True)


def _summed(total: Any, given: Sequence[Any], result: Any) -> Any:
    """A sum over a stack of values is a blend of them."""
    flat = [x for each in given for x in (each if isinstance(each, (list, tuple)) else [each])]
    stacks = [x for x in flat if isinstance(x, Marked) and x.spans and x.ndim > 1]
    if not stacks or not _is_new(total, flat) or total.ndim == 0:
        return result
    stack, size = stacks[0], total.numel()
    if stack.numel() == size * stack.shape[0]:
        spans = folded(stack.spans, stack.shape[0], size)
    else:
        spans = ((0, size, stack.origins),) if len(stack.spans) == 1 else ()
    marked = _with_marks(total, spans, True)
    return marked if total is result else type(result)((marked, *result[1:]))


def _copy_of(original: PatternBuffer, result: Tensor) -> PatternBuffer:
    twin = _buffer(result, original.origin, original.role, False)
    if is_untouched(original) and not result.is_meta:
        vouch_for(result)
        twin.accept()
    return twin


def _admit(name: str, target: Any, sources: Sequence[Any]) -> bool:
    """Readies the target for a write or refuses that. It is false if the write is to be left out."""
    if not isinstance(target, Tensor) or not any(_spans(x) for x in sources):
        return True
    if name != "data_" and (parameter := parameter_or_itself(target)) is not target:
        is_admitted = _admit(name, parameter, sources)
        if not torch._C._is_alias_of(parameter, target):  # It has taken another pattern.
            target.data = plain(parameter)
        return is_admitted
    sources = [parameter_or_itself(x) for x in sources]
    size = target.numel()
    is_copy = name in ("copy_", "data_")
    if not isinstance(target, Marked):
        if type(target) is Tensor and all(x.numel() == size for x in sources if _spans(x)):
            _write_to_ordinary(target, sources, is_copy or name == "out_")
        return True
    is_alike = not mixes_patterns(_blended([target, *sources], size))
    if is_compiling() and (type(target) is PatternBuffer or not is_alike):
        if not is_alike:
            torch._dynamo.graph_break()
        return True
    if type(target) is PatternBuffer and target.is_live:
        if not is_alike:  # The values have been written by now, and were not marked.
            target.origin.is_mixed = True
            target.origin.refuse_if_mixed()
        # The average of a pattern with itself is that pattern, whatever rounding would make of its indices.
        source = sources[0]
        if name == "copy_" and type(source) is PatternBuffer:
            return source.role != target.role or not source.is_intact()
        return not (name == "addcdiv_" or (name == "copy_" and source.is_floating_point()))
    if is_alike:
        return True
    owner, spans = _owner(target), _blended(sources, size)
    origins = origins_in(spans)
    layer = owner.origins[0].layer() if owner.origins else None
    if layer is not None and not any(owner is own for own in layer._sources_of_values().values()):
        layer = None
    is_whole = size == owner.numel() and (
        (target.shape, target.stride()) == (owner.shape, owner.stride())
        or (target.is_contiguous() and owner.is_contiguous())
    )
    is_mixed = mixes_patterns(spans) if layer is None else not are_one_pattern(origins)
    # A trace misses the writes of ordinary tensors, so it is no ground for taking a pattern.
    is_copy = is_copy and isinstance(sources[0], Marked) and sources[0].shape == target.shape
    if not (is_copy and is_whole) or is_mixed:
        if layer is not None:  # An average may have scaled its values already.
            owner.origins[0].is_mixed = True
        raise ValueError(f"{origins[0].layer_name}: {MIXED}")
    if layer is None:
        owner.origins, owner.spans = origins, spans if owner.spans else ()
    else:
        layer._follow(origins[0])
        target.data = owner.view(target.shape)
    target.origins, target.spans = owner.origins, owner.spans
    return True


def _write_to_ordinary(target: Tensor, sources: Sequence[Any], overwrites: bool) -> None:
    spans = _blended(sources if overwrites else [target, *sources], target.numel())
    if not mixes_patterns(spans):
        _traced(target, spans)
    elif is_compiling():
        torch._dynamo.graph_break()
    elif not overwrites and not target.any():  # A sum that has been cleared starts anew.
        _write_to_ordinary(target, sources, True)
    else:
        vars(target).pop("tolva_trace", None)
        _with_marks(target, spans, False)


def _owner(tensor: Marked) -> Marked:
    """The tensor whose memory this one is an alias of, or else itself."""
    owner = tensor.aliased
    if owner is None or isinstance(tensor, nn.Parameter):
        return tensor
    return owner if is_compiling() or torch._C._is_alias_of(owner, tensor) else tensor
