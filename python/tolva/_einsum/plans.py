"""Contractions that are prepared once and run many times."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tolva import _core
from tolva._arrays import Array, apply_quickly, is_compiling, recordable, traceable
from tolva._arrays.dtypes import HALF_TYPES
from tolva._core import einsum as native
from tolva._einsum import mixed
from tolva._einsum.apply import contract, contract_quickly, einsum_op
from tolva._einsum.dtypes import COUNTED, stored_type
from tolva._einsum.equation import Equation, Labelled, split_arguments
from tolva._einsum.options import (
    Options,
    check_factors,
    check_slices,
)
from tolva._einsum.progress import NEEDS_EAGER, with_progress
from tolva._epilogue import pack_epilogue, unpack_epilogue

_PICKLE_FORMAT = 1


class Layout(NamedTuple):
    """An operand without its memory."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    def view(self, device: str) -> _core.View:
        return _core.View(0, self.dtype, device, self.shape, self.strides)


class Plan:
    """A contraction for operands of fixed shapes, types and device, with any strides. Made by `tolva.plan`.

    Any number of threads may call one plan at once. Printing it shows the order and each step's kernel.
    """

    def __init__(
        self,
        equation: Equation,
        layouts: Sequence[Layout],
        device: str,
        dtype: str,
        options: Options,
        alpha: complex = 1,
        beta: complex = 0,
        matrices: dict[int, Any] | None = None,
        epilogue: Any = None,
    ) -> None:
        # Builtin values only: this is what is pickled, and what torch.compile is given.
        self._state = (
            equation if isinstance(equation, str) else tuple(equation),
            tuple(map(tuple, layouts)),
            device,
            dtype,
            tuple(options),
            alpha,
            beta,
        )
        self._equation, self._layouts, self._device = equation, tuple(layouts), device
        self._dtype, self._options, self._alpha, self._beta = dtype, options, alpha, beta
        # Those that the plan was made from decide its order and its workspace.
        self._matrices, self._epilogue = matrices or {}, epilogue

    def _plan_with(self, options: Options) -> native.Plan:
        views: list[Any] = [layout.view(self._device) for layout in self._layouts]
        factors = [self._matrices.get(index, 0.0) for index in range(len(views))]
        sparse, epilogue = None, None
        if self._matrices or self._epilogue:
            parts = mixed.gather_mixed([x for x in factors if type(x) is not float], None, self._epilogue)
            parts = parts._replace(matrices=self._matrices)
            sparse, index_arrays = parts.patterns()
            for index, values in zip(self._matrices, parts.call.views(), strict=True):
                views[index] = values
            epilogue = parts.epilogue
            views += map(parts.call.view, [*index_arrays, *(epilogue.arguments if epilogue else ())])
        options = options._replace(dtype=self._dtype)
        return native.Plan(
            einsum_op(self._equation, options, sparse=sparse, epilogue=epilogue and epilogue.op),
            views,
            len(factors),
        )

    @functools.cached_property
    def _settled(self) -> Options:
        """With the order and the slices that the search has found, which then hold for every call."""
        if len(self._layouts) < 3 or self._matrices:
            return self._options
        found = self._plan_with(self._options)
        settled = self._options._replace(path=tuple(map(tuple, found.path())))
        return settled if settled.memory_limit is None else settled._replace(sliced=tuple(found.sliced()))

    @functools.cached_property
    def _native(self) -> native.Plan:
        return self._plan_with(self._settled)

    @functools.cached_property
    def _bare_op(self) -> _core.Op | None:
        """The operation on arrays of the plan's type, if those are all the operands that it needs."""
        is_bare = self._alpha == 1 and self._beta == 0 and self._epilogue is None
        is_uniform = all(layout.dtype == self._dtype for layout in self._layouts)
        return (
            einsum_op(self._equation, self._settled)
            if is_bare and is_uniform and self._dtype not in COUNTED
            else None
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape."""
        return self._native.shape()

    @property
    def path(self) -> list[tuple[int, ...]]:
        """The order of the contraction, in opt_einsum's form."""
        return [tuple(step) for step in self._native.path()]

    @property
    def slices(self) -> int:
        """How many slices there are. Their results add up to the whole. Without slicing there is one."""
        return self._native.slices()

    @property
    def flops(self) -> int:
        """Real floating-point operations: a real multiply-add counts 2 and a complex one 8."""
        return round(self._native.flops())

    @property
    def workspace_bytes(self) -> int:
        """Temporary bytes for operands laid out as those that the plan was made from, and a new result."""
        return self._native.workspace_bytes()

    def __str__(self) -> str:
        return self._native.describe()

    def __repr__(self) -> str:
        shapes = ", ".join(str(layout.shape) for layout in self._layouts)
        equation = f"{self._equation!r} " if isinstance(self._equation, str) else ""
        return f"<tolva.Plan {equation}for {shapes}, {self._dtype} on {self._device}>"

    @recordable
    def __call__(
        self,
        *operands: Any,
        out: Array = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        slices: range | None = None,
        strip_exponent: bool | None = None,
        progress: bool | Callable[[float], Any] = False,
    ) -> Array:
        """Runs the plan, and gives `out` or a new array.

        `alpha`, `beta` and `strip_exponent` replace the plan's own. `slices` is a range of the numbers below
        `plan.slices`, and the result is then the sum of only those. `progress` is as in einsum.
        """
        if is_compiling():
            if progress:
                raise TypeError(NEEDS_EAGER)
            bounds = (slices.start, slices.stop, slices.step) if isinstance(slices, range) else None
            if bounds is None and slices is not None:
                check_slices(slices, 0)
            epilogue = pack_epilogue("einsum", self._epilogue)
            return _call_state(
                self._state, mixed.pack(operands), out, (alpha, beta, bounds, strip_exponent), epilogue
            )
        if not (slices is strip_exponent is None and progress is False) or self._options.strip_exponent:
            return self._contract(
                operands, out, alpha, beta, self._options_for(slices, strip_exponent), progress
            )
        if not self._matrices and self._native.accepts(operands):
            op = self._bare_op if alpha is beta is None else None
            if op is not None and (results := apply_quickly(op, operands, out, True, True)):
                return results[0]
            dtype, search, path, limit, precision, autotune, sliced, _, _ = self._settled
            if sliced:
                return self._contract(operands, out, alpha, beta, self._settled)
            result = contract_quickly(
                self._equation,
                operands,
                out,
                self._alpha if alpha is None else alpha,
                self._beta if beta is None else beta,
                dtype,
                path or (search != "none" and search),
                limit,
                precision,
                self._epilogue,
                autotune,
            )
            if result is not None:
                return result
        return self._contract(operands, out, alpha, beta, self._settled)

    def _options_for(self, slices: Any, strip_exponent: bool | None) -> Options:
        options = self._settled
        if slices is not None:
            options = options._replace(slices=check_slices(slices, self.slices))
        return options if strip_exponent is None else options._replace(strip_exponent=bool(strip_exponent))

    def _contract(
        self,
        operands: Sequence[Any],
        out: Array,
        alpha: Any,
        beta: Any,
        options: Options,
        progress: Any = False,
    ) -> Array:
        alpha, beta = self._alpha if alpha is None else alpha, self._beta if beta is None else beta
        equation = self._equation if isinstance(self._equation, str) else "," * (len(self._layouts) - 1)
        arrays = split_arguments(equation, operands)[1]
        parts = mixed.gather_mixed(arrays, out, self._epilogue, self._options.dtype)
        promoted = parts.call.dtype
        is_widened = self._options.dtype is None and stored_type(promoted, out) != promoted
        # Numbers have then taken a type that the plan could not foresee.
        self._check(mixed.gather_mixed(arrays, out, None, promoted) if is_widened else parts)
        factors = check_factors(alpha, beta, out)
        return with_progress(progress, parts.call, lambda: contract(parts, self._equation, options, *factors))

    def _check(self, parts: mixed.Mixed) -> None:
        """A number, kept in float32, may stand for a half array."""
        call = parts.call
        if len(call.operands) != len(self._layouts):
            raise ValueError(
                f"einsum: the plan is for {len(self._layouts)} operands but got {len(call.operands)}"
            )
        if call.device != self._device:
            raise ValueError(f"einsum: the plan is for {self._device} but operand 0 is on {call.device}")
        for index, (shape, layout) in enumerate(zip(parts.shapes, self._layouts, strict=True)):
            if shape != layout.shape:
                raise ValueError(
                    f"einsum: the plan is for shape {layout.shape} in operand {index} but got {shape}"
                )
            if (dtype := call.library.dtype(call.operands[index])) == layout.dtype:
                continue
            is_same_call = call.dtype in HALF_TYPES and self._dtype in (call.dtype, self._options.dtype)
            if not (is_same_call and {dtype, layout.dtype} == {call.dtype, "float32"}):
                raise TypeError(f"einsum: the plan is for {layout.dtype} in operand {index} but got {dtype}")

    def __getstate__(self) -> dict[str, Any]:
        epilogue = pack_epilogue("einsum", self._epilogue)
        # Slices must keep their numbers wherever the plan is loaded.
        options = self._options if self._options.memory_limit is None else self._settled
        return {
            "format": _PICKLE_FORMAT,
            "plan": (*self._state[:4], tuple(options), *self._state[5:]),
            "matrices": self._matrices,
            "epilogue": epilogue,
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] != _PICKLE_FORMAT:
            raise ValueError(
                f"plan: this tolva reads format {_PICKLE_FORMAT}, but the pickle has {stored['format']}"
            )
        equation, layouts, device, dtype, options, alpha, beta = stored["plan"]
        equation = equation if isinstance(equation, str) else Labelled(*equation)
        layouts, epilogue = (
            [Layout(*item) for item in layouts],
            unpack_epilogue(stored.get("epilogue")),
        )
        Plan.__init__(
            self,
            equation,
            layouts,
            device,
            dtype,
            Options(*options),
            alpha,
            beta,
            stored.get("matrices"),
            epilogue,
        )


# Pickles name the class where it will always be.
Plan.__module__ = "tolva"


@traceable
def _call_state(
    state: Any, operands: Sequence[Any], out: Array, settings: Sequence[Any], epilogue: Any
) -> Array:
    restored = Plan.__new__(Plan)
    restored.__setstate__({"format": _PICKLE_FORMAT, "plan": state, "epilogue": epilogue})
    alpha, beta, bounds, strip_exponent = settings
    options = restored._options
    if bounds is not None or strip_exponent is not None:
        options = restored._options_for(bounds and range(*bounds), strip_exponent)
    return restored._contract(mixed.unpack(operands), out, alpha, beta, options)
