"""Plans for block tensors."""

from collections.abc import Callable
from typing import Any

from tolva._arrays import Array, gather
from tolva._arrays.dtypes import COMPLEX, KINDS
from tolva._arrays.tracing import outside_graphs
from tolva._core import Spec
from tolva._einsum import block_operands
from tolva._einsum.block_operands import Signature, find_contraction, label_name, refuse_options
from tolva._einsum.equation import Equation, Labelled, split_arguments
from tolva._einsum.options import Options, check_number
from tolva._einsum.plans import Plan
from tolva.blocks._structure import Structure

_PICKLE_FORMAT = 1


class BlockPlan(Plan):
    """A contraction for operands of fixed blocks, sections and types."""

    def __init__(
        self, equation: Equation, signature: Signature, device: str, options: Options, alpha: complex
    ) -> None:
        self._equation, self._signature, self._device = equation, signature, device
        self._options, self._alpha = options, alpha
        self._contraction = find_contraction(equation, signature, options)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._contraction.structure.shape if self._contraction.structure else ()

    @property
    def path(self) -> list[tuple[int, ...]]:
        return list(self._contraction.path)

    @property
    def slices(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        each = 8 if KINDS[self._signature.dtype] == COMPLEX else 2
        return each * sum(step.multiply_adds for step in self._contraction.steps)

    @property
    def workspace_bytes(self) -> int:
        specs = [
            Spec(dtype, (outline.size,) if isinstance(outline, Structure) else outline, self._device)
            for outline, dtype in zip(self._signature.outlines, self._signature.types, strict=True)
        ]
        return self._contraction.op.workspace_bytes(specs, self._contraction.op.results(specs))

    def __str__(self) -> str:
        lines = [f"{self._signature.dtype} block tensors, {self.flops:,} operations"]
        separator = "" if isinstance(self._equation, str) else " "
        for terms, pairs, blocks, multiply_adds in self._contraction.steps:
            *inputs, output = (separator.join(label_name(self._equation, x) for x in term) for term in terms)
            lines.append(
                f"  {','.join(inputs)}->{output}: {pairs:,} pairs into {blocks:,} blocks, "
                f"{multiply_adds:,} multiply-adds"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        equation = f"{self._equation!r} " if isinstance(self._equation, str) else ""
        operands = ", ".join(map(str, self._signature.outlines))
        return f"<tolva.Plan {equation}for {operands}, {self._signature.dtype} on {self._device}>"

    @outside_graphs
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
        refuse_options(
            out=out is not None,
            beta=bool(beta),
            slices=slices not in (None, range(1)),
            strip_exponent=bool(strip_exponent),
            progress=bool(progress),
        )
        if len(operands) == 1:
            operands = split_arguments("," * (len(self._signature.types) - 1), operands)[1]
        if not block_operands.has_blocks(operands):
            raise TypeError("einsum: the plan is for block tensors, but no operand is one")
        signature, arrays = block_operands.read_operands(operands, self._options.dtype)
        if signature != self._signature:
            self._refuse(signature)
        return block_operands.run_contraction(
            self._contraction, arrays, self._alpha if alpha is None else alpha
        )

    def _refuse(self, given: Signature) -> None:
        outlines, types, dtype = self._signature
        if len(given.types) != len(types):
            raise ValueError(f"einsum: the plan is for {len(types)} operands but got {len(given.types)}")
        for index, (own, other) in enumerate(zip(outlines, given.outlines, strict=True)):
            if own != other:
                raise ValueError(f"einsum: the plan is for {_difference(own, other, f'operand {index}')}")
            if types[index] != given.types[index]:
                raise TypeError(
                    f"einsum: the plan is for {types[index]} in operand {index} but got {given.types[index]}"
                )
        raise TypeError(f"einsum: the plan is for a result of {dtype} but these operands give {given.dtype}")

    def __getstate__(self) -> dict[str, Any]:
        outlines, types, dtype = self._signature
        return {
            "format": _PICKLE_FORMAT,
            "equation": self._equation if isinstance(self._equation, str) else tuple(self._equation),
            "outlines": [
                {"sections": item.sections, "keys": item.keys} if isinstance(item, Structure) else item
                for item in outlines
            ],
            "types": (types, dtype),
            "device": self._device,
            "options": tuple(self._options._replace(path=tuple(self.path))),
            "alpha": self._alpha,
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] != _PICKLE_FORMAT:
            raise ValueError(
                f"plan: this tolva reads format {_PICKLE_FORMAT}, but the pickle has {stored['format']}"
            )
        equation = (
            stored["equation"] if isinstance(stored["equation"], str) else Labelled(*stored["equation"])
        )
        outlines = tuple(Structure(**item) if isinstance(item, dict) else item for item in stored["outlines"])
        signature, options = Signature(outlines, *stored["types"]), Options(*stored["options"])
        BlockPlan.__init__(self, equation, signature, stored["device"], options, stored["alpha"])


def _difference(planned: Any, given: Any, operand: str) -> str:
    if isinstance(planned, Structure) and isinstance(given, Structure):
        own, other = (
            {key: place[1:] for key, place in zip(item.keys, item.places, strict=True)}
            for item in (planned, given)
        )
        for key in [*own, *other]:
            if own.get(key) != other.get(key):
                wanted, found = (f"shape {item[key]}" if key in item else "nothing" for item in (own, other))
                return f"{wanted} at block {key} of {operand} but got {found}"
        return f"sections {planned.sections} in {operand} but got {given.sections}"
    return f"{planned} in {operand} but got {given}"


@outside_graphs
def plan_blocks(
    equation: Equation, operands: tuple[Any, ...], alpha: Any, dtype: Any, optimize: Any, precision: Any
) -> BlockPlan:
    options = block_operands.read_options(dtype, optimize, precision)
    signature, arrays = block_operands.read_operands(operands, options.dtype)
    options = block_operands.with_optimizer(options, optimize, equation, signature)
    return BlockPlan(
        equation, signature, gather("einsum", arrays).device, options, check_number("alpha", alpha)
    )
