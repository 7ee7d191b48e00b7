"""The state of a layer with a sparse weight, and how it is moved, saved and loaded."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tolva import sparse
from tolva._arrays import imported, is_compiling, recordable
from tolva._arrays.torch import TORCH
from tolva._arrays.torch.state import is_distributed
from tolva._epilogue import resolve
from tolva._kernel.elementwise import Bound
from tolva.sparse._matrix import OBSERVERS
from tolva.sparse._pattern import Pattern, inspect, owner_of
from tolva.torch._replaced_weight import ReplacedWeight
from tolva.torch._sparse_formats import checked_values
from tolva.torch._sparse_marks import (
    Marked,
    PatternBuffer,
    check_values,
    inspected_pattern,
    live_buffer,
    mark,
    origins_of,
    plain,
    unmarked,
)
from tolva.torch._sparse_origins import (
    FORMAT_VERSION,
    MIXED,
    NAMES,
    Origin,
    are_one_pattern,
    belongs_to,
    fingerprint,
    not_for_these_indices,
)
from tolva.torch._sparse_saved import note_saved, parameter_or_itself
from tolva.torch._tracers import unobserved
from tolva.torch._versioned import VersionedModule

if TYPE_CHECKING:
    from typing_extensions import Self

_layers: set[weakref.ref["SparseLayer"]] = set()
#: A layer may give its Parameter values for another pattern, and must then find the matrices over it.
_matrices: set[weakref.ref[sparse.Matrix]] = set()
OBSERVERS[nn.Parameter] = OBSERVERS[Marked] = lambda matrix: _matrices.add(
    weakref.ref(matrix, _matrices.discard)
)
# Optimizers only take their tensors together if those are of a listed class.
if isinstance(_listed := getattr(imported("torch.optim.optimizer"), "_foreach_supported_types", None), list):
    _listed.append(Marked)


class SparseLayer(VersionedModule):
    """Has the parameters `weight_values` and `bias`, and the buffers `indices`, `indptr` and `format`."""

    _version = FORMAT_VERSION
    _is_sharded = False
    #: Whether `sparsify` has put it in the place of a dense layer.
    _replaces_dense = False
    #: How often loading has changed the shape of the values.
    _resizings = 0

    indices: Tensor
    indptr: Tensor
    format: Tensor

    def __init__(self, weight: Any, bias: Tensor | None = None, epilogue: Any = None) -> None:
        super().__init__()
        weight = sparse.matrix(weight)
        library = owner_of(weight._data)
        values, indices, indptr = (
            array if library is TORCH else TORCH.from_numpy(library.to_numpy(array), library.device(array))
            for array in weight._arrays()
        )
        if isinstance(bias, bool):
            raise TypeError(f"{type(self).__name__}: the bias must be a tensor or None but is {bias}")
        bias = None if bias is None else torch.as_tensor(bias)
        if bias is not None and tuple(bias.shape) != weight.shape[:1]:
            raise ValueError(
                f"{type(self).__name__}: the bias must have shape {weight.shape[:1]}"
                f" but has {tuple(bias.shape)}"
            )
        self.weight_values = _parameter(values)
        if bias is not None:
            # A fractional bias beside integer values, or a complex one beside real values, keeps its type.
            dtype = values.dtype if torch.can_cast(bias.dtype, values.dtype) else bias.dtype
            bias = _parameter(bias.to(values.device, dtype))
        self.register_parameter("bias", bias)
        self._shape = weight.shape
        self._install(self._inspect(indices, indptr, values, values.device))
        self._bound_names: tuple[str, ...] = ()
        self.epilogue = epilogue

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES:  # The pattern is being replaced by hand, and the values with it.
            for values in self._sources_of_values().values():
                values.__dict__.pop("origins", None)
        # nn.Module would register a module under this name, and never ask the property.
        (object if name == "epilogue" else nn.Module).__setattr__(self, name, value)

    @property
    def epilogue(self) -> Any:
        if not self._bound_names:
            return self._epilogue
        return Bound(self._epilogue, tuple([getattr(self, name) for name in self._bound_names]))

    @epilogue.setter
    def epilogue(self, epilogue: Any) -> None:
        """What is bound to a kernel becomes the layer's own, to be trained, moved and saved with it."""
        resolve(epilogue, type(self).__name__)
        for name in self._bound_names:
            delattr(self, name)
        self._epilogue, self._bound_names = epilogue, ()
        if isinstance(epilogue, Bound) and epilogue.arguments:
            self._epilogue = epilogue.kernel
            self._bound_names = tuple(f"epilogue_{name}" for name in epilogue.kernel.inputs[1:])
            for name, value in zip(self._bound_names, epilogue.arguments, strict=True):
                self._hold(name, value)

    @property
    def weight(self) -> sparse.Matrix:
        """The weight as a matrix over `weight_values`."""
        return self._weight_over(self.weight_values)

    @recordable
    def _weight_over(self, values: Tensor) -> sparse.Matrix:
        matrix = self._matrix(values, False)
        return ReplacedWeight(matrix._pattern, matrix._data) if self._replaces_dense else matrix

    def _weight_for_call(self) -> sparse.Matrix:
        """The same over an ordinary tensor, which takes the quick way."""
        return self._matrix(self.weight_values, True)

    def _matrix(self, values: Tensor, is_for_call: bool) -> sparse.Matrix:
        buffers: dict[str, Any] = self._buffers
        indices, indptr = buffers["indices"], buffers["indptr"]
        if type(buffers["format"]) is not PatternBuffer:
            values = checked_values(values, [buffers[name] for name in NAMES], self._shape)
        if is_compiling():  # The operator looks for the inspected pattern, each time that it runs.
            # It cannot see the mark of values that are computed in the graph.
            if type(indices) is PatternBuffer and not isinstance(values, nn.Parameter):
                check_values(values, indices.origin)
            return sparse.Matrix(Pattern(indices, indptr, *self._shape), values)
        pattern = inspected_pattern(indices, indptr, values) or Pattern(indices, indptr, *self._shape)
        return sparse.Matrix(pattern, unmarked(values) if is_for_call else values)

    @classmethod
    def _copy_of(cls, module: nn.Linear | nn.Conv2d, block: tuple[int, int] | None, **options: Any) -> "Self":
        weight, bias = current_value(module, "weight"), current_value(module, "bias")
        layer = cls(sparse.matrix(weight.detach().flatten(1), block), bias, **options)
        layer.weight_values.requires_grad_(weight.requires_grad)
        if bias is not None:
            layer.bias.requires_grad_(bias.requires_grad)
        return layer.train(module.training)

    def _describe(self) -> str:
        values = self.weight_values
        share = values.numel() / max(self._shape[0] * self._shape[1], 1)
        return f"bias={self.bias is not None}, block={tuple(values.shape[1:]) or None}, density={share:.3g}"

    def _sources_of_values(self) -> dict[str, Tensor]:
        """`weight_values`, or the parameters from which a pruned or parametrized layer computes them."""
        return {name: tensor for name, tensor in self.named_parameters() if "weight_values" in name}

    def _device(self) -> torch.device:
        """Where the pattern belongs."""
        sources = list(self._sources_of_values().values())
        return _beside(sources[0] if sources else self.weight_values)

    def _inspect(self, indices: Tensor, indptr: Tensor, values: Tensor, device: torch.device) -> Pattern:
        placeholder = torch.empty((), device=device).expand(values.shape)
        return inspect(placeholder, plain(indices).to(device), plain(indptr).to(device), self._shape)

    def _install(self, pattern: Pattern, shared: Sequence[Tensor | None] = (None,) * len(NAMES)) -> None:
        """`shared` has tensors whose memory the buffers take."""
        origin = Origin(pattern, self)
        for name, tensor in zip(NAMES, shared, strict=True):
            self._buffers[name] = live_buffer(origin, name, self._buffers.get(name), tensor)
        self._mark_values()
        _layers.add(weakref.ref(self, _layers.discard))

    def _mark_values(self) -> None:
        if isinstance(self.indices, PatternBuffer) and not self._is_sharded:
            for values in self._sources_of_values().values():
                mark(values, self.indices.origins)

    def _change_pattern(self, pattern: Pattern, shape: torch.Size) -> None:
        """The Parameter stays, for its optimizer. So the layers and matrices that share it change too.

        It gets new memory, so that whatever shares only the old memory keeps the old weight.
        """
        values = self._parameters.get("weight_values")
        layers = [each for each in all_layers() if each._parameters.get("weight_values") is values]
        matrices = [matrix for matrix in _alive(_matrices) if matrix._data is values]
        if values is not None and (matrices or len(layers) > 1):
            old = self._fingerprint()
            for layer in [each for each in layers if each is not self and each._fingerprint() == old]:
                layer._install(pattern)
            for matrix in matrices:
                if matrix._pattern.structure is not None and fingerprint(matrix._pattern) == old:
                    matrix._pattern = pattern.flipped() if matrix._pattern.transposed else pattern
        self._install(pattern)
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            if "weight_values" in name and not is_distributed(tensor):
                _renew(tensor, shape if name == "weight_values" else tensor.shape)

    def _fingerprint(self) -> int:
        """Of the pattern that the layer had before any write into its buffers."""
        if isinstance(self.indices, PatternBuffer):
            return self.indices.origin.fingerprint
        return fingerprint(self._pattern())

    def _pattern(self) -> Pattern:
        """The pattern in the buffers, inspected now if they were replaced or are on another device."""
        pattern = inspected_pattern(self.indices, self.indptr, self._parameters.get("weight_values"))
        device = self._device()
        if pattern is None or pattern.indptr.device != device:
            return self._inspect(self.indices, self.indptr, self.weight_values, device)
        return pattern

    def _follow(self, other: Origin) -> None:
        """Takes the pattern of values that are about to be copied here."""
        if other.pattern.shape != self._shape:
            raise ValueError(
                f"{type(self).__name__}: the weight has shape {self._shape} but the values are "
                f"of one of shape {other.pattern.shape}"
            )
        values = self.weight_values
        self._change_pattern(self._inspect(*other.pattern[:2], values, self._device()), values.shape)

    @contextlib.contextmanager
    def _without_pattern(self) -> Iterator[None]:
        """Hides its buffers from a method of nn.Module, which passes over those that are None."""
        hidden = {name: self._buffers[name] for name in NAMES}
        self._buffers.update(dict.fromkeys(NAMES))
        try:
            yield
        finally:
            self._buffers.update(hidden)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Self":
        """The pattern follows the values to their device, and is never cast or emptied."""
        inspected = inspected_pattern(self.indices, self.indptr, self._parameters.get("weight_values"))
        with self._without_pattern():
            super()._apply(lambda tensor: fn(unmarked(tensor)), recurse)
        if (pattern := self._pattern()) is not inspected:
            self._install(pattern)
        self._mark_values()
        return self

    def _attributes(self) -> dict[str, Any]:
        """All that is pickled but the pattern. A parametrized layer's own __getstate__ only raises."""
        others = {name: buffer for name, buffer in self._buffers.items() if name not in NAMES}
        return super().__getstate__() | {"_buffers": others}

    def _restore(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_buffers": dict.fromkeys(NAMES) | attributes["_buffers"]})

    def __getstate__(self) -> dict[str, Any]:
        indices, indptr = self._pattern()[:2]
        return self._attributes() | {
            "_pattern": (FORMAT_VERSION, indices.clone(), indptr.clone(), *self._shape)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        version, indices, indptr, *shape = attributes.pop("_pattern")
        self._check_format(version)
        self._restore(attributes | {"_shape": tuple(shape)})
        self._install(self._inspect(indices, indptr, self.weight_values, self._device()))

    def __copy__(self) -> "Self":
        """As for other modules, the two share their parameters and their buffers."""
        twin = self.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Self":
        """An inspected pattern never changes, so the two layers share it."""
        pattern = self._pattern()
        twin = memo[id(self)] = self.__new__(type(self))
        twin._restore(copy.deepcopy(self._attributes(), memo))
        twin._install(pattern)
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if isinstance(self.indices, PatternBuffer):
            self.indices.origin.refuse_if_mixed()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            names = [*NAMES, *(name for name in self._parameters if "weight_values" in name)]
            destination.update({prefix + name: plain(destination[prefix + name]) for name in names})
            for name in names[len(NAMES) :]:
                if isinstance(self._parameters[name], Marked):
                    note_saved(destination[prefix + name], self, name)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *rest: Any,
    ) -> None:
        """The saved pattern replaces this one, whatever its number of entries."""
        _, missing_keys, _, error_messages = rest
        own = [prefix + name for name in NAMES]
        missing_keys += [key for key in own if key not in state_dict]
        others = {key: value for key, value in state_dict.items() if key not in own}
        try:
            if any(key in state_dict for key in own[:2]):
                # The saved pattern counts, and not that of the layer over whose memory it may have been read.
                others = {k: x if parameter_or_itself(x) is x else x.detach() for k, x in others.items()}
                saved = [*map(state_dict.get, own), self._saved_values(others, prefix)]
                self._load_pattern(saved, local_metadata)
            else:
                self._follow_loose_values(others, prefix)
        except (TypeError, ValueError) as error:
            error_messages.append(f"{prefix}{type(self).__name__}: {error}")
            return
        with self._without_pattern():
            super()._load_from_state_dict(others, prefix, local_metadata, *rest)
        self._mark_values()
        original = self._parameters.get("weight_values_orig")
        if original is not None and not is_distributed(original):
            # What pruning left at the last call is for the old pattern.
            self.weight_values = current_value(self, "weight_values").detach()

    def _saved_values(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor | None:
        """A pruned or parametrized layer computes them from other keys, and its own stand in for them."""
        if "weight_values" in self._parameters:
            return state_dict.get(prefix + "weight_values")
        is_whole = all(prefix + name in state_dict for name in self._sources_of_values())
        return self.weight_values if is_whole else None

    def _follow_loose_values(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Values that are loaded without indices bring the pattern that they are marked with."""
        sources = self._sources_of_values()
        given = {name: parameter_or_itself(state_dict.get(prefix + name)) for name in sources}
        origins = [origin for values in given.values() for origin in origins_of(values)]
        if not origins or all(origin.fingerprint == self._fingerprint() for origin in origins):
            return
        is_whole = all(isinstance(x, Marked) and x.shape == sources[name].shape for name, x in given.items())
        if not (is_whole and are_one_pattern(origins)):
            raise ValueError(f"weight_values of another pattern need its indices too, or else {MIXED}")
        self._follow(origins[0])

    def _load_pattern(self, saved: list[Any], metadata: dict[str, Any]) -> None:
        indices, indptr, header, values = saved
        if indices is None or indptr is None or header is None or values is None:
            raise ValueError("indices, indptr, format and weight_values can only be loaded together")
        version, *shape = header.tolist()
        if header.dtype == torch.int64 and version > 0:
            self._check_format(version)
            if tuple(shape) != self._shape:
                raise ValueError(f"the weight has shape {self._shape} but the saved one has {tuple(shape)}")
        is_assigned = metadata.get("assign_to_params_buffers")
        pattern = self._inspect(indices, indptr, values, _beside(values) if is_assigned else self._device())
        # The layer's own values may have been overwritten together with its buffers.
        marks = (
            ()
            if any(values is own for own in (self.weight_values, *self.parameters()))
            else origins_of(values)
        )
        if not belongs_to(header, pattern) or any(each.fingerprint != fingerprint(pattern) for each in marks):
            raise ValueError(not_for_these_indices(self._shape))
        if values.shape != self.weight_values.shape:
            if is_distributed(self.weight_values):
                raise ValueError(
                    f"sharded values of shape {tuple(self.weight_values.shape)} cannot take the saved "
                    f"shape {tuple(values.shape)}: load before sharding"
                )
            self._resizings += 1
        own = self._own_if_equal(pattern)  # A CUDA graph may be using that.
        if is_assigned and not torch.__future__.get_swap_module_params_on_conversion():
            # torch is about to replace the state, so whatever holds the old tensors keeps the old weight.
            self._buffers.update(dict.fromkeys(NAMES))
            if (old := self._parameters.get("weight_values")) is not None:
                self._parameters["weight_values"] = nn.Parameter(plain(old), old.requires_grad)
        if own is None or values.shape != self.weight_values.shape:
            self._change_pattern(own := pattern, values.shape)
        if is_assigned:  # What shares the values shares the buffers, and so sees a write to them.
            self._install(own, [indices, indptr, header if version < 0 else None])
        elif self.format[0] > 0:  # An earlier release's was read in place.
            self._install(own)

    def _own_if_equal(self, pattern: Pattern) -> Pattern | None:
        try:
            own = inspected_pattern(self.indices, self.indptr)
        except ValueError:
            return None
        is_equal = (
            own is not None
            and own.indptr.device == pattern.indptr.device
            and fingerprint(own) == fingerprint(pattern)
        )
        return own if is_equal else None


def all_layers() -> list[SparseLayer]:
    return _alive(_layers)


def _alive(references: set[weakref.ref[Any]]) -> list[Any]:
    """Reads a copy of the set, which other threads may change."""
    return [each for reference in list(references) if (each := reference()) is not None]


def _beside(values: Tensor) -> torch.device:
    """Values on the meta device have no memory, so their pattern waits on the CPU."""
    return torch.device("cpu") if values.is_meta else values.device


@unobserved()
def _renew(parameter: Tensor, shape: torch.Size) -> None:
    """New memory for the same Parameter, which stays an inference tensor if it is one."""
    parameter.grad = None
    with torch.inference_mode(parameter.is_inference()):
        if parameter.shape == shape:
            parameter.data = parameter.data.clone()
            return
        resized = parameter.new_empty(shape)
        # While an earlier loss lives, autograd expects the old shape, until it sees a change of type.
        other = torch.float32 if resized.dtype == torch.float64 else torch.float64
        parameter.data = resized.new_empty(0, dtype=other)
        parameter.data = resized


def current_value(module: nn.Module, name: str) -> Any:
    """What the module's next call would use.

    After torch.nn.utils.prune the attribute is only what the last call left: it misses any later step of an
    optimizer, and requires no gradient if that call ran without them.
    """
    with torch.enable_grad():
        if hasattr(module, f"{name}_orig") and hasattr(module, f"{name}_mask"):
            original = getattr(module, f"{name}_orig")
            return original * getattr(module, f"{name}_mask").to(original.dtype)
        return getattr(module, name)


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(
        plain(tensor).clone(), requires_grad=tensor.is_floating_point() or tensor.is_complex()
    )
