"""The Tensor class."""

import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from tolva._arrays import Array, Library, gather, library_of, register_container, to_keep
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._arrays.tracing import outside_graphs
from tolva.blocks._arithmetic import dense_op, norm_op, sum_op
from tolva.blocks._graph import apply
from tolva.blocks._structure import Key, Sections, Structure
from tolva.sparse._scaling import conjugated, scaled

_PICKLE_FORMAT = 1


@register_container
class Tensor:
    """A tensor whose modes are cut into named sections, and which stores only some of the blocks.

    Make one with `tensor`. `t + u` and `t - u` match blocks by their keys, and `2 * t`, `t / 2` and `-t`
    scale them. In JAX it is a pytree whose only leaf is `data`.
    """

    __slots__ = ("__weakref__", "_data", "_structure")
    # So that `array * tensor` comes here.
    __array_ufunc__ = None
    __array_priority__ = 1000

    def __init__(self, structure: Structure, data: Array = None) -> None:
        if not isinstance(structure, Structure):
            raise TypeError("Tensor: make one with tolva.blocks.tensor")
        self._structure, self._data = structure, data

    @property
    def data(self) -> Array:
        """All values in one flat array: the blocks in the order of their keys, each row-major."""
        return self._data

    @data.setter
    def data(self, data: Array) -> None:
        # `t.data *= 2` ends by assigning the array that it has changed.
        if data is not self._data:
            raise AttributeError("Tensor: data cannot be replaced: use with_data")

    @property
    @outside_graphs
    def blocks(self) -> Mapping[Key, Array]:
        """The blocks by key, in order. They are views of `data` where its library has views."""
        data, library, structure = self._data, self._library("blocks"), self._structure
        return MappingProxyType({
            key: library.reshape(data[offset : offset + math.prod(shape)], shape)
            for key, (offset, *shape) in zip(structure.keys, structure.places, strict=True)
        })  # fmt: skip

    @property
    def sections(self) -> tuple[Sections, ...]:
        """For each mode, a dict from the names of its sections to their extents, in order."""
        return tuple(map(dict, self._structure.sections))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`."""
        return self._structure.shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self._structure.shape)

    @property
    def dtype(self) -> Any:
        """The type of the values, as their library names it."""
        return self._data.dtype

    @outside_graphs
    def with_data(self, data: Array) -> "Tensor":
        """The same blocks with other values, of any type, library or device. No copy is made."""
        if data is None:
            raise TypeError("with_data: data must be an array, but is None")
        call = gather("with_data", [data], names=["data"])
        if (shape := tuple(call.operands[0].shape)) != (self._structure.size,):
            raise ValueError(f"with_data: data must have shape {(self._structure.size,)}, but has {shape}")
        if KINDS[call.dtype] < FLOATING:
            raise TypeError(f"with_data: data must be floating or complex, but is {call.dtype}")
        return Tensor(self._structure, to_keep(data, call.operands[0]))

    @outside_graphs
    def to_dense(self) -> Array:
        """A new array with each mode's sections in the order of their names, and zeros where no block is."""
        return apply("to_dense", dense_op(self._structure, self._type("to_dense")), self._data)[0]

    def conj(self) -> "Tensor":
        """The complex conjugate. The sections keep their names."""
        return Tensor(self._structure, conjugated(self._data))

    @outside_graphs
    def norm(self) -> Array:
        """The Frobenius norm, as a real array of rank 0."""
        return apply("norm", norm_op(self._type("norm")), self._data)[0]

    def __add__(self, other: "Tensor") -> "Tensor":
        return self._plus(other, False) if isinstance(other, Tensor) else NotImplemented

    def __sub__(self, other: "Tensor") -> "Tensor":
        return self._plus(other, True) if isinstance(other, Tensor) else NotImplemented

    def __mul__(self, factor: Any) -> "Tensor":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Tensor":
        return self._scaled(operator.truediv, divisor)

    def __neg__(self) -> "Tensor":
        return Tensor(self._structure, -self._data)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError("a block tensor is not made dense implicitly: use to_dense()")

    def __repr__(self) -> str:
        return f"<tolva.blocks.Tensor of {self._structure}, {getattr(self._data, 'dtype', None)}>"

    def __getstate__(self) -> dict[str, Any]:
        structure = self._structure
        return {
            "format": _PICKLE_FORMAT,
            "sections": self.sections,
            "keys": structure.keys,
            "data": self._data,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != _PICKLE_FORMAT:
            raise ValueError(
                f"Tensor: this tolva reads format {_PICKLE_FORMAT}, but the pickle has {state.get('format')}"
            )
        self._structure, self._data = Structure(state["sections"], state["keys"]), state["data"]

    def _flatten(self) -> tuple[Any, Structure]:
        return self._data, self._structure

    @staticmethod
    def _unflatten(structure: Structure, data: Any) -> "Tensor":
        return Tensor(structure, data)

    def _library(self, operation: str) -> Library:
        """JAX may have put anything in place of the data, such as a stack of them."""
        library = library_of(self._data)
        if library is None or self._data.shape != (self._structure.size,):
            found = f"shape {tuple(self._data.shape)}" if library else type(self._data).__name__
            raise ValueError(
                f"{operation}: a block tensor's data must be {self._structure.size} values, not of {found}"
            )
        return library

    def _type(self, operation: str) -> str:
        return self._library(operation).dtype(self._data)

    @outside_graphs
    def _plus(self, other: "Tensor", subtracts: bool) -> "Tensor":
        operation = "subtract" if subtracts else "add"
        types = self._type(operation), other._type(operation)
        is_plain = types[0] == types[1]
        dtype = types[0] if is_plain else gather(operation, [self._data, other._data]).dtype
        op, structure = sum_op(operation, self._structure, other._structure, types, dtype)
        return Tensor(structure, apply(operation, op, self._data, other._data)[0])

    @outside_graphs
    def _scaled(self, operation: Callable[[Any, Any], Array], factor: Any) -> "Tensor":
        data = scaled(operation, self._data, factor, "Tensor", "For other products use einsum")
        return Tensor(self._structure, data)
