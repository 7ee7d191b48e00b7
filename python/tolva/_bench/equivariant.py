"""The tensor product of an equivariant network, forward and backward, beside e3nn."""

import functools
import importlib
import itertools
import math
from collections.abc import Callable

from tolva import blocks, plan
from tolva._arrays import Array
from tolva._bench.harness import Bench
from tolva._bench.results import Row

EQUATION = "ei,ej,ijk->ek"
DEGREE = 3


def _measure(bench: Bench, case: str, edges: int) -> None:
    torch = bench.xp
    o3 = bench.peer("e3nn") and importlib.import_module("e3nn.o3")

    def coupling(*degrees: int) -> Array:
        """Without e3nn the values are random, which costs the same."""
        if not o3:
            return bench.random([2 * degree + 1 for degree in degrees])
        return (o3.wigner_3j(*degrees) * math.sqrt(2 * degrees[2] + 1)).to(bench.device)

    table = blocks.tensor(
        {
            (l1, l2, (l3, l1, l2)): coupling(l1, l2, l3)
            for l1, l2, l3 in itertools.product(range(DEGREE + 1), repeat=3)
            if abs(l1 - l2) <= l3 <= l1 + l2
        }
    )
    x, y = (bench.random([edges, extent]).requires_grad_() for extent in table.shape[:2])
    product = plan(EQUATION, x, y, table)
    seed = product(x, y, table).with_data(bench.random([edges * table.shape[2]]))

    def gradients(forward: Callable[[Array, Array], Array], seed: Array) -> tuple[Array, Array]:
        return torch.autograd.grad(forward(x, y), (x, y), seed)

    work = functools.partial(gradients, lambda x, y: product(x, y, table).data, seed.data)
    matrix = table.to_dense().flatten(0, 1)
    forwards = {"torch dense": lambda x, y: (x[:, :, None] * y[:, None]).flatten(1) @ matrix}
    if o3:
        irreps = o3.Irreps([(1, (degree, 1)) for degree in range(DEGREE + 1)])
        forwards["e3nn"] = o3.FullTensorProduct(irreps, irreps, [ir for _, ir in irreps]).to(bench.device)
    ways = {name: functools.partial(gradients, way, seed.to_dense()) for name, way in forwards.items()}
    error = max(bench.relative_error(torch.cat(work()), torch.cat(way())) for way in ways.values())
    if not bench.peer("torch"):
        del ways["torch dense"]
    bench.add(Row(case, bench.time(work), bench.time_peers(case, ways), error=error, tolerance=1e-5))


def run(bench: Bench) -> None:
    edges = 1000 if bench.quick else 10_000
    cases = {f"{edges} edges": edges} if bench.has_torch else {}
    title = f"Clebsch-Gordan product up to l={DEGREE}, forward and backward, float32"
    for case, count in bench.suite("blocks-equivariant", title, cases):
        _measure(bench, case, count)
