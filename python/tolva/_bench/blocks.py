"""The two-site product of DMRG with U(1) symmetry, beside loops over its blocks and other libraries."""

import functools
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tolva import blocks, plan
from tolva._arrays import Array
from tolva._bench import block_peers, equivariant
from tolva._bench.harness import Bench
from tolva._bench.results import Row

#: The left environment, the state, the operators of two sites and the right environment.
TERMS = ("awc", "cstd", "wusx", "xvty", "byd")
OUTPUT = "auvb"
CPU_BONDS = (32, 256, 1024)
GPU_BONDS = (512, 1024, 4096)
#: The sections of the Heisenberg chain's operator, and of a spin, by twice their spin along z.
OPERATOR, SPIN = {-2: 1, 0: 3, 2: 1}, {-1: 1, 1: 1}

_Blocks = dict[tuple[int, ...], Array]
#: The axes for tensordot, and the keys of each pair and of its product.
_LoopStep = tuple[tuple[list[int], list[int]], list[tuple[Any, Any, Any]]]


def bond_sections(dimension: int) -> dict[int, int]:
    """A bell curve over the charges, which widens slowly with the dimension as a real state's does."""
    width = 1 + math.log2(dimension) / 4
    weights = {charge: math.exp(-0.5 * (charge / width) ** 2) for charge in range(-16, 17, 2)}
    extents = {
        charge: round(dimension * weight / sum(weights.values())) for charge, weight in weights.items()
    }
    extents[0] += dimension - sum(extents.values())
    return {charge: extent for charge, extent in extents.items() if extent}


def operands(bench: Bench, dimension: int) -> list[blocks.Tensor]:
    bond = bond_sections(dimension)

    def filled(modes: Sequence[dict[int, int]], keys: list[tuple[int, ...]]) -> blocks.Tensor:
        allowed = [key for key in keys if all(map(dict.__contains__, modes, key))]
        return blocks.tensor(
            {key: bench.random(list(map(dict.__getitem__, modes, key)), "float64") for key in allowed}
        )

    left, right = (
        filled([bond, OPERATOR, bond], [(a, w, a - w) for a in bond for w in OPERATOR]) for _ in "lr"
    )
    state = filled([bond, SPIN, SPIN, bond], [(a, s, t, a + s + t) for a in bond for s in SPIN for t in SPIN])
    site = filled(
        [OPERATOR, SPIN, SPIN, OPERATOR], [(w, u, s, w + u - s) for w in OPERATOR for u in SPIN for s in SPIN]
    )
    return [left, state, site, site, right]


def plan_loop(tensors: Sequence[blocks.Tensor]) -> tuple[list[_LoopStep], str]:
    """From left to right, with the pairs found beforehand. Also gives the labels of the result."""
    labels, keys, steps = TERMS[0], list(tensors[0].blocks), []
    for term, tensor in zip(TERMS[1:], tensors[1:], strict=True):
        shared = [label for label in labels if label in term]
        axes = [labels.index(label) for label in shared], [term.index(label) for label in shared]
        kept = [axis for axis, label in enumerate(labels + term) if label not in shared]
        others = list(tensor.blocks)
        pairs = [
            (key, other, tuple((key + other)[axis] for axis in kept))
            for key in keys
            for other in others
            if all(key[i] == other[j] for i, j in zip(*axes, strict=True))
        ]
        steps.append((axes, pairs))
        labels, keys = "".join((labels + term)[axis] for axis in kept), list({pair[2]: 0 for pair in pairs})
    return steps, labels


def run_loop(module: Any, steps: Sequence[_LoopStep], factors: Sequence[_Blocks]) -> _Blocks:
    current = factors[0]
    for (axes, pairs), factor in zip(steps, factors[1:], strict=True):
        made: _Blocks = {}
        for key, other, target in pairs:
            product = module.tensordot(current[key], factor[other], axes)
            if target in made:
                made[target] += product
            else:
                made[target] = product
        current = made
    return current


def cpu_peers(
    bench: Bench, tensors: Sequence[blocks.Tensor], steps: Sequence[_LoopStep]
) -> dict[str, Callable[[], Any]]:
    tensors = [tensor.with_data(bench.numpy(tensor.data)) for tensor in tensors]
    ways: dict[str, Callable[[], Any]] = {}
    if bench.peer("numpy"):
        ways["numpy loop"] = functools.partial(run_loop, np, steps, [dict(t.blocks) for t in tensors])
    for name, prepare in [("symmray", block_peers.in_symmray), ("tenpy", block_peers.in_tenpy)]:
        if module := bench.peer(name):
            ways |= prepare(module, tensors, [axes for axes, _ in steps])
    return ways


def _measure(bench: Bench, case: str, dimension: int) -> None:
    tensors = operands(bench, dimension)
    start = time.perf_counter()
    product = plan(f"{','.join(TERMS)}->{OUTPUT}", *tensors)
    _ = product.workspace_bytes
    notes = {"planning": f"{(time.perf_counter() - start) * 1e3:.0f} ms"}
    work = functools.partial(product, *tensors)
    seconds = bench.time(work)

    steps, labels = plan_loop(tensors)
    assert labels == OUTPUT
    factors = [dict(tensor.blocks) for tensor in tensors]
    loop = functools.partial(run_loop, bench.xp, steps, factors)
    peers = {}
    if bench.is_gpu and bench.peer("torch"):
        peers["torch loop in a graph"] = bench.clock.time_graph(loop)
        notes["in a graph"] = f"{bench.clock.time_graph(work) * 1e6:.0f} us"
    elif not bench.is_gpu:
        ways = cpu_peers(bench, tensors, steps)
        peers = bench.time_peers(case, ways)
        if importlib.util.find_spec("threadpoolctl"):
            # On small blocks the threads of a BLAS can cost far more than they gain.
            with importlib.import_module("threadpoolctl").threadpool_limits(1, "blas"):
                peers = {name: min(best, bench.time(ways[name])) for name, best in peers.items()}

    result = work()
    error = bench.relative_error(result.data, blocks.tensor(loop()).data)
    traffic = sum(tensor.data.nbytes for tensor in [*tensors, result])
    ideal = bench.roofline(traffic, product.flops, "float64")
    bench.add(Row(case, seconds, peers, roofline=ideal, error=error, tolerance=1e-12, notes=notes))


def run(bench: Bench) -> None:
    bonds = GPU_BONDS if bench.is_gpu else CPU_BONDS
    cases = {f"bond {dimension}": dimension for dimension in (bonds[:1] if bench.quick else bonds)}
    for case, dimension in bench.suite(
        "blocks-dmrg", "two-site DMRG product with U(1) blocks, float64", cases
    ):
        _measure(bench, case, dimension)
    equivariant.run(bench)
