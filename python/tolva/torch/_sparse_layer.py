"""The state of a layer with a sparse weight, and how it is moved, saved and loaded."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tolva import sparse
from tolva._arrays import is_compiling
from tolva._arrays.torch import TORCH
from tolva._epilogue import resolve
from tolva._kernel.elementwise import Bound
from tolva.sparse._pattern import Pattern, inspect, owner_of

if TYPE_CHECKING:
    from typing_extensions import Self

_FORMAT_VERSION = 1


class SparseLayer(nn.Module):
    """Beside `weight_values` and `bias`, the state_dict has `indices`, `indptr` and `format`.

    The indices are no buffers, since a buffer may be overwritten without the checks and the inspection.
    """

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
        self._bound_names: tuple[str, ...] = ()
        self.epilogue = epilogue
        self._pattern: Pattern = inspect(self.weight_values, indices, indptr, weight.shape)
        #: The copies of indices and indptr that state_dicts share, and their versions when last read.
        self._shown: list[Tensor] = []
        self._shown_versions: list[int] = []

    def __setattr__(self, name: str, value: Any) -> None:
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
                is_buffer = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
                (self.register_buffer if is_buffer else self.__setattr__)(name, value)

    @property
    def weight(self) -> sparse.Matrix:
        """The weight as a matrix over `weight_values`."""
        if not is_compiling():
            self._check_state_dict()
        pattern = self._pattern
        # torch.func.functional_call lends the keys of a state_dict as attributes.
        if "indices" in self.__dict__:
            pattern = Pattern(self.__dict__["indices"], self.__dict__["indptr"], *pattern.shape)
        return sparse.Matrix(pattern, self.weight_values)

    def _check_state_dict(self) -> None:
        """Whoever wrote another pattern into a state_dict has also written the live values."""
        versions = [tensor._version for tensor in self._shown]
        if versions != self._shown_versions and not _are_equal(self._shown, self._pattern[:2]):
            raise ValueError(
                f"{type(self).__name__}: another pattern was written into this layer's state_dict. After "
                "loading in place, pass it to load_state_dict; when averaging, leave out the integer tensors"
            )
        self._shown_versions = versions

    def _forget_state_dict(self) -> None:
        self._shown, self._shown_versions = [], []

    @classmethod
    def _copy_of(cls, module: nn.Linear | nn.Conv2d, block: tuple[int, int] | None, **options: Any) -> "Self":
        weight, bias = _current(module, "weight"), _current(module, "bias")
        layer = cls(sparse.matrix(weight.detach().flatten(1), block), bias, **options)
        layer.weight_values.requires_grad_(weight.requires_grad)
        if bias is not None:
            layer.bias.requires_grad_(bias.requires_grad)
        return layer.train(module.training)

    def _describe(self) -> str:
        weight = self.weight
        share = weight.nnz / max(weight.shape[0] * weight.shape[1], 1)
        return f"bias={self.bias is not None}, block={weight.block}, density={share:.3g}"

    def _inspect(self, indices: Tensor, indptr: Tensor, values: Tensor, device: torch.device) -> Pattern:
        # Values on the meta device have no memory, so the pattern waits on the CPU.
        device = torch.device("cpu") if device.type == "meta" else device
        placeholder = torch.empty((), dtype=values.dtype, device=device).expand(values.shape)
        with torch.inference_mode(False):  # Or autograd could not save the indices.
            return inspect(placeholder, indices.to(device), indptr.to(device), self._pattern.shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Self":
        self._check_state_dict()
        super()._apply(fn, recurse)
        if self.weight_values.device != self._pattern.indptr.device:
            self._pattern = self._inspect(*self._pattern[:2], self.weight_values, self.weight_values.device)
            self._forget_state_dict()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._check_state_dict()
        indices, indptr, *shape = self._pattern[:4]
        state = {key: value for key, value in super().__getstate__().items() if not key.startswith("_shown")}
        return state | {"_pattern": (_FORMAT_VERSION, indices.clone(), indptr.clone(), *shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *arrays = state["_pattern"]
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"{type(self).__name__}: this release reads format {_FORMAT_VERSION}, not {version}"
            )
        super().__setstate__(state | {"_pattern": Pattern(*arrays)})
        self._forget_state_dict()
        self._pattern = self._inspect(arrays[0], arrays[1], self.weight_values, self.weight_values.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._shown:
            with torch.inference_mode(False):  # An inference tensor has no version.
                self._shown = [tensor.clone() for tensor in self._pattern[:2]]
            self._shown_versions = [tensor._version for tensor in self._shown]
        destination[prefix + "indices"], destination[prefix + "indptr"] = map(Tensor.detach, self._shown)
        destination[prefix + "format"] = torch.tensor([_FORMAT_VERSION, *self._pattern.shape])

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The saved pattern replaces this one, whatever its number of entries."""
        own = [prefix + name for name in ("indices", "indptr", "format")]
        missing_keys += [key for key in own if key not in state_dict]
        if any(key in state_dict for key in own[:2]):
            try:
                saved = [*map(state_dict.get, own), self._saved_values(state_dict, prefix)]
                self._load_pattern(saved, local_metadata)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{type(self).__name__}: {error}")
                return
        rest = {key: value for key, value in state_dict.items() if key not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _saved_values(self, state_dict: Mapping[str, Any], prefix: str) -> Tensor | None:
        """A pruned or parametrized layer computes them from other keys, and its own stand in for them."""
        if "weight_values" in self._parameters:
            return state_dict.get(prefix + "weight_values")
        sources = (name for name, _ in self.named_parameters() if "weight_values" in name)
        return self.weight_values if all(prefix + name in state_dict for name in sources) else None

    def _load_pattern(self, saved: list[Any], metadata: dict[str, Any]) -> None:
        indices, indptr, header, values = saved
        if indices is None or indptr is None or header is None or values is None:
            raise ValueError("indices, indptr, format and weight_values can only be loaded together")
        version, *shape = header.tolist()
        if version != _FORMAT_VERSION:
            raise ValueError(f"this release reads format {_FORMAT_VERSION}, not {version}")
        if tuple(shape) != self._pattern.shape:
            raise ValueError(
                f"the weight has shape {self._pattern.shape} but the saved one has {tuple(shape)}"
            )
        device = values.device if metadata.get("assign_to_params_buffers") else self.weight_values.device
        old, self._pattern = self._pattern, self._inspect(indices, indptr, values, device)
        if not _are_equal(self._shown, self._pattern[:2]):
            self._forget_state_dict()
        is_same = _are_equal(old[:2], self._pattern[:2]) and values.shape == self.weight_values.shape
        if "weight_values" in self._parameters and not is_same:
            _renew(self.weight_values, values.shape)


def _are_equal(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> bool:
    return all(a.device == b.device and torch.equal(a, b) for a, b in zip(firsts, seconds, strict=False))


@torch.inference_mode(False)
def _renew(parameter: Tensor, shape: torch.Size) -> None:
    """New memory, so that what shares the old pattern keeps its values. An optimizer keeps the parameter."""
    parameter.grad = None
    if parameter.shape == shape:
        parameter.data = parameter.data.clone()
        return
    resized = parameter.new_empty(shape)
    # While an earlier loss lives, autograd expects the old shape, until it sees a change of type.
    other = torch.float32 if resized.dtype == torch.float64 else torch.float64
    parameter.data = resized.new_empty(0, dtype=other)
    parameter.data = resized


def _current(module: nn.Module, name: str) -> Any:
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
        tensor.detach().clone(), requires_grad=tensor.is_floating_point() or tensor.is_complex()
    )
