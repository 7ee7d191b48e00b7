"""A program must not be able to tell `accelerate` from torch, but by its report."""

import random
import threading

import pytest

import tolva
from suites import opinfo

torch = pytest.importorskip("torch")

DECOMPOSITIONS = ["linalg.eigh", "linalg.eigvalsh", "linalg.svd", "linalg.svdvals"]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error)


def assert_as_torch(function, *arguments, **tolerances):
    """Gives the report."""
    expected = outcome(function, *arguments)
    with tolva.torch.accelerate() as report:
        found = outcome(function, *arguments)
    assert type(found) is type(expected)
    if type(expected) is tuple and isinstance(expected[0], type):
        # On a GPU torch can trip over the layout of its own complex SVD's tangent, which tolva need not do.
        assert found == expected or "the same layout as primal" in expected[1]
    else:
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    return report


def calls(name, device, dtype, requires_grad=False):
    """Each sample as its tensors and a function of them that is free of phases. Batches are made large."""
    function = opinfo.operator(name).op
    # torch cannot draw matrices of the types that it refuses.
    drawn = "float32" if name in DECOMPOSITIONS and dtype != "complex128" else dtype
    for sample in opinfo.samples(name, device, drawn, requires_grad):
        if name == "einsum":
            yield sample.input, lambda *x, s=sample: torch.einsum(*s.args, *x)
        elif name == "tensordot":
            yield [sample.input, *sample.args], lambda *x, s=sample: torch.tensordot(*x, **s.kwargs)
        else:

            def call(a, sample=sample):
                a = a.expand(16, *a.shape)
                return sample.output_process_fn_grad(
                    function(a + a.mH if "eig" in name else a, **sample.kwargs)
                )

            yield [sample.input.to(getattr(torch, dtype))], call


TRIANGULAR = {
    "qr": lambda a, b: torch.linalg.qr(a).R.abs(),
    "cholesky": lambda a, b: torch.linalg.cholesky(a @ a.mT, upper=True),
    "inv": lambda a, b: torch.linalg.inv(a),
    "slogdet": lambda a, b: torch.linalg.slogdet(a).logabsdet,
    "solve": lambda a, b: torch.linalg.solve(a, b[..., 0]),
    "solve_triangular": lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=False, left=False),
}


@pytest.mark.parametrize("name", TRIANGULAR)
def test_qr_cholesky_and_systems(rng, torch_device, name):
    function = TRIANGULAR[name]
    a, b = (torch.tensor(rng.standard_normal((256, 3, k)), device=torch_device) for k in (3, 2))

    def with_gradient(a, b):
        result = function(a := a.clone().requires_grad_(), b)
        return result, *torch.autograd.grad(result.sum(), a)

    assert assert_as_torch(with_gradient, a, b).taken == {f"linalg.{name}": 1}
    assert not assert_as_torch(torch.func.vmap(function), a[None], b[None]).taken
    assert not assert_as_torch(function, a.long(), b).taken
    a[5] = 0
    assert bool(assert_as_torch(function, a, b).taken) == (name == "qr")


@pytest.mark.parametrize("dtype", ["bool", "int32", "bfloat16", "float32", "complex128"])
@pytest.mark.parametrize("name", ["einsum", "tensordot", *DECOMPOSITIONS])
def test_values_types_and_errors(torch_device, name, dtype):
    tolerance = {"float32": 1e-3, "bfloat16": 0.05}.get(dtype, 1e-9)
    reports = [
        assert_as_torch(call, *tensors, atol=tolerance, rtol=tolerance)
        for tensors, call in calls(name, torch_device, dtype)
    ]
    if dtype != "bfloat16":
        assert any(report.taken for report in reports) == (dtype in ("float32", "complex128"))


@pytest.mark.parametrize("name", ["einsum", "tensordot", *DECOMPOSITIONS])
def test_derivatives_and_transforms(torch_device, name):
    def forms(call, *x):
        def loss(*x):
            results = call(*x)
            return sum(y.real.sin().sum() for y in (results if isinstance(results, tuple) else [results]))

        first = torch.autograd.grad(loss(*x), x, create_graph=True)
        second = torch.autograd.grad(first[0].abs().square().sum(), x[0])
        tangent = torch.func.jvp(loss, x, tuple(t.detach().cos() for t in x))[1]
        return *first, *second, tangent, torch.func.vmap(loss)(*(torch.stack([t, 2 * t]) for t in x))

    samples = list(calls(name, torch_device, "complex128", True))[:: 7 if name == "linalg.svd" else 1]
    reports = [assert_as_torch(forms, call, *tensors) for tensors, call in samples]
    assert any(report.taken.total() == 3 for report in reports)


def test_equations_that_only_one_of_the_two_takes():
    rng, taken = random.Random(0), 0
    pieces = [*"aabbcA"] * 4 + ["...", "...", " ", ". ..", "é"]
    for _ in range(1500):
        terms = [rng.choices(pieces, k=rng.randint(0, 3)) for _ in range(rng.randint(2, 3))]
        shapes = [[rng.choice([2, 2, 2, 2, 1, 1, 3]) for _ in term] for term in terms]
        output = rng.choice(["", "->", "->", "- >"])
        output += "".join(rng.choices(pieces, k=rng.randint(0, 2))) if output else ""
        equation = ",".join(map("".join, terms)) + output
        operands = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        taken += assert_as_torch(torch.einsum, equation, *operands).taken.total()
    assert taken > 100


@pytest.mark.parametrize(
    "dims",
    [
        0,
        1,
        2,
        3,
        -1,
        True,
        ([0], [1]),
        ([-1, 0], [0, 1]),
        ([0, 0], [1, 1]),
        ([1, 1], [0, 2]),
        ([2], [0]),
        ([1], [2]),
        [[0], []],
    ],
)
def test_axes_of_tensordot(dims):
    assert_as_torch(torch.tensordot, torch.randn(2, 3), torch.randn(3, 2, 1), dims)


def test_conventions_of_torch_that_tolva_does_not_share(torch_device):
    a = torch.randn(16, 4, 4, dtype=torch.complex128, device=torch_device)

    def gradient(loss, a):
        return torch.autograd.grad(loss(a := a.clone().requires_grad_()), a)[0]

    def write_through(a):
        torch.einsum("bii->bi", a := a.clone()).zero_()
        return a

    assert assert_as_torch(gradient, lambda a: torch.linalg.eigh(a)[1].real.sum(), a).taken
    assert assert_as_torch(
        gradient, lambda a: torch.linalg.svd(a)[0][..., 2:].abs().sum() * 0, a[..., :2]
    ).taken
    assert assert_as_torch(lambda a: torch.linalg.svd(a).S, a).taken
    assert not assert_as_torch(write_through, a).taken
    assert not assert_as_torch(torch.einsum, "bij,bjk", a, a.real).taken
    a[3] = torch.nan
    for function in (
        torch.linalg.eigvalsh,
        torch.linalg.svd,
        lambda a: torch.linalg.svdvals(a.requires_grad_()),
    ):
        assert not assert_as_torch(function, a).taken


def test_autocast(torch_device):
    a = torch.randn(8, 8, device=torch_device)
    with torch.autocast(a.device.type, torch.bfloat16):
        for call in lambda: torch.einsum("ij,jk", a, a.bfloat16()), lambda: torch.tensordot(a, a, 1):
            assert_as_torch(call, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_both_runs_of_a_checkpoint_agree(is_reentrant, is_inside):
    def layer(a, b):
        return torch.linalg.eigh(torch.einsum("bij,bjk->bik", a, b))[1]

    def checkpointed(function):
        return lambda *x: torch.utils.checkpoint.checkpoint(function, *x, use_reentrant=is_reentrant)

    def gradients(model):
        leaves = [x.clone().requires_grad_() for x in operands]
        (model(*leaves) ** 4).sum().backward()
        return [x.grad for x in leaves]

    operands, faster = torch.randn(2, 20, 4, 4, dtype=torch.float64), tolva.torch.accelerate()
    model = checkpointed(faster(layer)) if is_inside else faster(checkpointed(layer))
    torch.testing.assert_close(gradients(model), gradients(layer))
    for mode in torch.no_grad(), torch.inference_mode():
        with mode, tolva.torch.accelerate() as report:
            layer(*operands)
        assert not report.left


def test_the_decorator_and_its_report():
    a, faster = torch.randn(4, 4), tolva.torch.accelerate()

    @faster
    def model(x):
        other = threading.Thread(target=torch.einsum, args=("ab,bc", a, a))
        other.start()
        other.join()
        return torch.linalg.det(torch.einsum("ij,jk", [x, a]))

    assert "TolvaOp" in str(model(a.clone().requires_grad_()).grad_fn.next_functions)
    model(a)
    torch.einsum("ij,jk", a, a)
    assert str(faster.report).splitlines() == [
        "Calls that tolva took: 2",
        "       2  einsum('ij,jk')",
        "Calls that were left to torch: 2",
        "       2  linalg.det: tolva has no such function",
    ]


def test_compiled_code_is_left_to_torch():
    a = torch.randn(4, 4)
    compiled = torch.compile(lambda a: torch.einsum("ij,jk", a, a), fullgraph=True, backend="aot_eager")
    assert not assert_as_torch(compiled, a).taken
