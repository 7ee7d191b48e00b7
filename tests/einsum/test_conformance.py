"""Every device, type and kind of kernel against the reference."""

import numpy as np
import pytest

import tolva
from backends import get_backend, random_array
from einsum.reference import check, make_operands, random_problem
from tolva._arrays import ITEM_SIZES

FLOATING = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]

# Each is large enough for the kernel that its name says, with ragged edges.
SHAPES = {
    "copy": ("ab->ab", dict(a=67, b=130)),
    "transpose": ("ab->ba", dict(a=131, b=200)),
    "aligned transpose": ("abc->cba", dict(a=64, b=3, c=128)),
    "short permutation": ("abcdef->fdbeac", dict(a=5, b=6, c=4, d=3, e=7, f=6)),
    "permutation of rows": ("abc->bac", dict(a=19, b=23, c=36)),
    "sum of rows": ("ab->a", dict(a=37, b=1500)),
    "sum of columns": ("ab->b", dict(a=1500, b=37)),
    "dot": ("a,a->", dict(a=150001)),
    "transposed dot": ("abcd,adbc->", dict(a=5, b=7, c=40, d=48)),
    "short dots": ("ab,ab->a", dict(a=9001, b=3)),
    "hadamard": ("ab,ba->ab", dict(a=97, b=132)),
    "outer product": ("ab,cd->cadb", dict(a=9, b=12, c=17, d=20)),
    "matrix times vector": ("ab,b->a", dict(a=301, b=520)),
    "vector times matrix": ("a,ab->b", dict(a=520, b=301)),
    "gate": ("xycf,abcdefghijkl->abxdeyghijkl", dict.fromkeys("abcdefghijklxy", 2)),
    "tiny core": ("ijk,zij->zk", dict(i=5, j=5, k=5, z=1111)),
    "product": ("ik,kj->ij", dict(i=131, j=77, k=69)),
    "aligned product": ("ki,jk->ij", dict(i=128, j=192, k=96)),
    "long sum": ("ki,kj->ij", dict(i=12, j=20, k=6001)),
    "batched product": ("bik,bkj->bij", dict(b=5, i=33, j=40, k=24)),
    "innermost batch": ("ikb,jkb->ijb", dict(b=24, i=21, j=18, k=19)),
    "large operand": ("adb,cd->cba", dict(a=40, b=36, c=24, d=32)),
    "large result": ("aged,cbfg->fedcba", dict(a=8, b=5, c=5, d=8, e=4, f=5, g=24)),
    "two summed labels": ("fbea,ecfd->dcba", dict(a=12, b=9, c=7, d=16, e=10, f=11)),
    "chain with a factor": ("bln,bl,blp->bpn", dict(b=6, l=32, n=24, p=20)),
    "chain": ("ef,fga,ehc,ghdb->abcd", dict(a=12, b=4, c=12, d=4, e=16, f=16, g=4, h=4)),
}

# Only a real GPU is quick enough for sizes that fill it.
LARGE_SHAPES = {
    "product": ("ik,kj->ij", dict(i=1501, j=1280, k=1032)),
    "permuted product": ("fbea,ecfd->dcba", dict(a=40, b=36, c=36, d=40, e=28, f=36)),
    "large operand": ("aebd,ce->dcba", dict(a=48, b=44, c=24, d=48, e=48)),
    "large result": ("bged,cafg->fedcba", dict(a=24, b=8, c=8, d=24, e=8, f=12, g=24)),
    "batched": ("bqhc,bkhc->bhqk", dict(b=9, c=32, h=8, k=200, q=256)),
    "long sum": ("kdac,ikcd->ia", dict(a=64, c=64, d=48, i=24, k=24)),
    "permutation": ("abcd->dbac", dict(a=44, b=45, c=46, d=48)),
}


def skip_unsupported(backend, dtype):
    if not backend.supports(dtype):
        pytest.skip(f"{backend.name} has no {dtype}")


@pytest.mark.parametrize("name", SHAPES)
def test_each_kind_of_kernel(device_backend, rng, name):
    equation, sizes = SHAPES[name]
    types = [*FLOATING, "int32", "uint8", "bool"]
    if device_backend.name == "stand-in":  # Each kernel costs a run of the host's compiler.
        types = ["float32", types[list(SHAPES).index(name) % len(types)]]
    for index, dtype in enumerate(filter(device_backend.supports, types)):
        operands = make_operands(rng, equation, sizes, dtype)
        for views in [index == 1] if device_backend.name == "stand-in" else [False, True]:
            check(device_backend, rng, equation, operands, views)


@pytest.mark.parametrize("name", LARGE_SHAPES)
@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.gpu
def test_sizes_that_fill_a_gpu(rng, name, dtype):
    equation, sizes = LARGE_SHAPES[name]
    operands = make_operands(rng, equation, sizes, dtype)
    check(get_backend("torch-cuda"), rng, equation, operands, views=dtype in ("float16", "complex128"))


@pytest.mark.parametrize(
    ("equation", "sizes"),
    [SHAPES["large result"], SHAPES["two summed labels"], LARGE_SHAPES["large operand"]],
    ids=["large result", "two summed labels", "large operand"],
)
def test_tf32_loses_nothing_of_short_significands(device_backend, rng, equation, sizes):
    operands = [operand.astype("float32") for operand in make_operands(rng, equation, sizes, "float16")]
    if device_backend.name == "stand-in" and operands[0].size > 10**6:
        pytest.skip("too large for the stand-in")
    plan = tolva.plan(equation, *map(device_backend.array, operands), precision="tf32")
    assert ("direct on TF32" in str(plan)) == device_backend.is_gpu
    check(device_backend, rng, equation, operands, precision="tf32")


@pytest.mark.parametrize("name", ["permuted product", "large operand", "batched", "long sum", "permutation"])
def test_sizes_beyond_the_caches(device_backend, rng, name):
    if device_backend.name == "stand-in":
        pytest.skip("too large for the stand-in")
    equation, sizes = LARGE_SHAPES[name]
    check(device_backend, rng, equation, make_operands(rng, equation, sizes, "float32"))


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_random_equations(device_backend, rng, dtype):
    skip_unsupported(device_backend, dtype)
    for _ in range({"numpy": 60, "stand-in": 2}.get(device_backend.name, 8)):
        count = rng.choice([1, 2, 2, 2, 3, 4])
        equation, shapes = random_problem(rng, count, [1, 2, 3, 4, 5, 8, 16, 17, 33, 64], 50_000)
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        if dtype == "float16":  # Keeps long products in range.
            operands = [np.asarray(operand / 2) for operand in operands]
        check(device_backend, rng, equation, operands, views=rng.random() < 0.6)


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_each_library_in_each_type(backend, rng, dtype):
    skip_unsupported(backend, dtype)
    operands = make_operands(rng, "ikb,bkj->jbi", dict(b=2, i=3, j=5, k=4), dtype)
    check(backend, rng, "ikb,bkj->jbi", operands)
    if backend.name != "stand-in":
        check(backend, rng, "ikb,bkj->jbi", operands, views=True)


def test_random_empty_extents(backend, rng):
    for _ in range(4 if backend.is_gpu else 30):
        equation, shapes = random_problem(rng, rng.integers(1, 4), [0, 0, 1, 3], 100)
        check(backend, rng, equation, [random_array(rng, shape, "float32") for shape in shapes])
