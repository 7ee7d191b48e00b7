"""Layers with a sparse weight."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tolva import sparse
from tolva._arrays.torch import TORCH
from tolva.sparse._pattern import Pattern, inspect, owner_of

if TYPE_CHECKING:
    from typing_extensions import Self

_FORMAT_VERSION = 1


class _SparseLayer(nn.Module):
    """The parameters are `values` and `bias`. The state_dict also has `indices`, `indptr` and `format`.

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
        bias = None if bias is None else torch.as_tensor(bias)
        if bias is not None and tuple(bias.shape) != weight.shape[:1]:
            raise ValueError(
                f"{type(self).__name__}: the bias must have shape {weight.shape[:1]}"
                f" but has {tuple(bias.shape)}"
            )
        self.values = _parameter(values)
        if bias is not None:
            # A fractional bias beside integer values, or a complex one beside real values, keeps its type.
            dtype = values.dtype if torch.can_cast(bias.dtype, values.dtype) else bias.dtype
            bias = _parameter(bias.to(values.device, dtype))
        self.register_parameter("bias", bias)
        self.epilogue = epilogue
        self._pattern: Pattern = inspect(self.values, indices, indptr, weight.shape)

    @property
    def weight(self) -> sparse.Matrix:
        """The weight as a matrix over `values`."""
        return sparse.Matrix(self._pattern, self.values)

    @classmethod
    def _copy_of(cls, module: nn.Linear | nn.Conv2d, block: tuple[int, int] | None, **options: Any) -> "Self":
        weight, bias = _current(module, "weight"), _current(module, "bias")
        layer = cls(sparse.matrix(weight.detach().flatten(1), block), bias, **options)
        layer.values.requires_grad_(weight.requires_grad)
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
        return inspect(placeholder, indices.to(device), indptr.to(device), self._pattern.shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Self":
        super()._apply(fn, recurse)
        if self.values.device != self._pattern.indptr.device:
            self._pattern = self._inspect(*self._pattern[:2], self.values, self.values.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        indices, indptr, *shape = self._pattern[:4]
        return super().__getstate__() | {
            "_pattern": (_FORMAT_VERSION, indices.clone(), indptr.clone(), *shape)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *arrays = state["_pattern"]
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"{type(self).__name__}: this release reads format {_FORMAT_VERSION}, not {version}"
            )
        super().__setstate__(state | {"_pattern": Pattern(*arrays)})
        self._pattern = self._inspect(arrays[0], arrays[1], self.values, self.values.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "indices"] = self._pattern.indices.clone()
        destination[prefix + "indptr"] = self._pattern.indptr.clone()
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
                self._load_pattern([state_dict.get(key) for key in (*own, prefix + "values")], local_metadata)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{type(self).__name__}: {error}")
                return
        rest = {key: value for key, value in state_dict.items() if key not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_pattern(self, saved: list[Any], metadata: dict[str, Any]) -> None:
        indices, indptr, header, values = saved
        if indices is None or indptr is None or header is None or values is None:
            raise ValueError("indices, indptr, format and values can only be loaded together")
        version, *shape = header.tolist()
        if version != _FORMAT_VERSION:
            raise ValueError(f"this release reads format {_FORMAT_VERSION}, not {version}")
        if tuple(shape) != self._pattern.shape:
            raise ValueError(
                f"the weight has shape {self._pattern.shape} but the saved one has {tuple(shape)}"
            )
        device = values.device if metadata.get("assign_to_params_buffers") else self.values.device
        self._pattern = self._inspect(indices, indptr, values, device)
        if values.shape != self.values.shape:
            # In place, so that an optimizer made before the load still holds the parameter.
            self.values.grad = None
            resized = self.values.new_empty(values.shape)
            # While an earlier loss lives, autograd expects the old shape, until it sees a change of type.
            other = torch.float32 if resized.dtype == torch.float64 else torch.float64
            self.values.data = resized.new_empty(0, dtype=other)
            self.values.data = resized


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


class SparseLinear(_SparseLayer):
    """epilogue(x @ weight.T + bias), where `weight` is anything that `tolva.sparse.matrix` takes.

    Training changes the stored values and leaves the pattern as it is.
    """

    @classmethod
    def from_dense(cls, module: nn.Linear, block: tuple[int, int] | None = None) -> "Self":
        """A copy of a pruned layer that stores its nonzero weights, or the blocks that hold one."""
        if not isinstance(module, nn.Linear):
            raise TypeError(
                f"SparseLinear.from_dense: the module must be a Linear but is a {type(module).__name__}"
            )
        return cls._copy_of(module, block)

    @property
    def in_features(self) -> int:
        return self._pattern.columns

    @property
    def out_features(self) -> int:
        return self._pattern.rows

    def forward(self, x: Tensor) -> Tensor:
        return sparse.linear(x, self.weight, self.bias, self.epilogue)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._describe()}"


class SparseConv2d(_SparseLayer):
    """A 1x1 convolution with a weight of [out_channels, in_channels]. Channels-last input stays so."""

    def __init__(
        self, weight: Any, bias: Tensor | None = None, epilogue: Any = None, stride: int | tuple[int, int] = 1
    ) -> None:
        super().__init__(weight, bias, epilogue)
        self.stride = tuple(stride) if isinstance(stride, Iterable) else (stride, stride)
        if len(self.stride) != 2 or min(self.stride) < 1:
            raise ValueError(f"SparseConv2d: the stride must be one or two positive integers but is {stride}")

    @classmethod
    def from_dense(cls, module: nn.Conv2d, block: tuple[int, int] | None = None) -> "Self":
        """A copy of a pruned layer that stores its nonzero weights, or the blocks that hold one."""
        if not isinstance(module, nn.Conv2d):
            raise TypeError(
                f"SparseConv2d.from_dense: the module must be a Conv2d but is a {type(module).__name__}"
            )
        if (
            module.kernel_size != (1, 1)
            or module.groups != 1
            or module.padding not in ((0, 0), "valid", "same")
        ):
            raise ValueError(
                "SparseConv2d.from_dense: the kernel must be 1x1, without groups or padding,"
                f" but the module is {module}"
            )
        return cls._copy_of(module, block, stride=module.stride)

    @property
    def in_channels(self) -> int:
        return self._pattern.columns

    @property
    def out_channels(self) -> int:
        return self._pattern.rows

    def forward(self, x: Tensor) -> Tensor:
        is_named = self.epilogue is None or isinstance(self.epilogue, str)  # Bound tensors broadcast as NCHW.
        channels_last = is_named and x.ndim == 4 and x.stride(1) == 1 and x.stride(3) != 1
        if x.ndim >= 3 and self.stride != (1, 1):
            x = x[..., :: self.stride[0], :: self.stride[1]]
        if channels_last:
            return sparse.conv2d(x.movedim(1, 3), self.weight, "NHWC", self.bias, self.epilogue).movedim(3, 1)
        return sparse.conv2d(x, self.weight, "NCHW", self.bias, self.epilogue)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, stride={self.stride}, {self._describe()}"
