"""What reductions mean for shapes, errors, batches and the higher derivatives."""

import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import func

import tolva
from kernel.reducing import RMS_NORM, SELECTIVE, ReducingProgram, rms_norm, selective, selective_arguments
from tolva._core import Modes
from tolva._kernel.definition import op_of

ROWS = np.arange(6.0).reshape(2, 3)


def test_an_output_is_narrow_unless_it_meets_the_axis_outside_a_reduction():
    kernel = tolva.elementwise("y = sum(x) + a; z = sum(a); w = a;", "x a", "y z w")
    assert [r.tolist() for r in kernel(ROWS, 2.0)] == [[[5], [14]], [[6], [6]], [[2], [2]]]
    assert [r.shape for r in kernel(ROWS, np.ones(3))] == [(2, 3), (2, 1), (2, 3)]
    assert [r.shape for r in kernel(np.ones((2, 1)), np.ones(3))] == [(2, 3), (2, 1), (2, 3)]


def test_a_state_is_wide_once_anything_wide_reaches_it():
    kernel = tolva.scan("y = u; u = v; v = x; total += sum(x);", "x", "", "u v total", "y total")
    x = np.ones((4, 2, 3))
    assert [r.shape for r in kernel(x)] == [(4, 2, 3), (4, 2, 1), (2, 3), (2, 3), (2, 1)]
    assert kernel(x, total=np.zeros(3))[-1].tolist() == [[12] * 3] * 2


def test_a_sequence_run_in_pieces_gives_the_same_bits(rng):
    *inputs, a = (x.astype("float32") for x in selective_arguments(rng, 2, 20, 5, 16))
    first, h = SELECTIVE(*(x[:, :9] for x in inputs), A=a)
    second, h = SELECTIVE(*(x[:, 9:] for x in inputs), A=a, h=h)
    for pieces, whole in zip((np.concatenate([first, second], 1), h), SELECTIVE(*inputs, A=a), strict=True):
        np.testing.assert_array_equal(pieces, whole)


def test_a_reduction_in_a_branch_sees_the_whole_row():
    kernel = tolva.elementwise("y = 0; if (x > 3) y = sum(x);", "x", "y")
    assert kernel(ROWS).tolist() == [[0, 0, 0], [0, 12, 12]]


def test_the_new_names_may_still_be_variables():
    old = tolva.elementwise("float amax = 2; sum = mean * amax + amin;", "mean amin", "sum")
    assert old(ROWS, 1).tolist() == (2 * ROWS + 1).tolist()
    assert "tolva_loop" in old.source()
    assert tolva.elementwise("sum = sum(mean) + mean(mean);", "mean", "sum")(ROWS).tolist() == [[4], [16]]


def test_source_and_pickles():
    for kernel in (RMS_NORM, SELECTIVE):
        assert "tolva_rows" in kernel.source()
        assert "row_sum" in pickle.loads(pickle.dumps(kernel)).source("cpu")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("y = sum(x, x);", "'sum' takes 1 argument"),
        ("y = with_slope(x, mean(x));", "a slope must be a function of the first argument"),
        ("y = x;" + "y += sum(y);" * 65, "may have 64 reductions"),
    ],
)
def test_bad_source(source, message):
    with pytest.raises(ValueError, match=message):
        tolva.elementwise(source, "x", "y")


def test_bad_calls():
    total, running = tolva.elementwise("y = sum(x);", "x", "y"), tolva.scan("v += sum(x);", "x", "", "v")
    with pytest.raises(ValueError, match="needs a last axis but the arguments have rank 0"):
        total(np.array(1.0))
    with pytest.raises(ValueError, match="needs a last axis but a step has rank 0"):
        running(np.ones(5))
    for kernel, x in [(total, torch.ones(4)), (running, torch.ones(4, 5))]:
        with pytest.raises(ValueError, match="needs a last axis"):
            func.vmap(kernel)(x)
    with pytest.raises(ValueError, match="amax and amin need an element"):
        tolva.elementwise("y = amin(x);", "x", "y")(np.ones((2, 0)))
    with pytest.raises(ValueError, match="lengths must be the same along the axis that is reduced"):
        running(np.ones((5, 2)), lengths=[1, 2])
    with pytest.raises(ValueError, match=r"\(2, 1\)"):
        total(ROWS, out=np.empty((2, 3)))


def test_what_needs_single_elements_refuses_a_reduction():
    bound, matrix = RMS_NORM.bind(2.0), np.eye(3)
    np.testing.assert_array_equal(bound(ROWS), RMS_NORM(ROWS, 2.0))
    for left in (matrix, torch.eye(3, requires_grad=True)):
        with pytest.raises(ValueError, match="an epilogue must work on single elements"):
            tolva.einsum("ij,jk->ik", left, left, epilogue=bound)
    with pytest.raises(ValueError, match="an epilogue must work on single elements"):
        tolva.sparse.matmul(tolva.sparse.matrix(matrix), matrix, epilogue=bound)
    for f in ("x / sum(x)", bound):
        with pytest.raises(ValueError, match="f must be a function of one eigenvalue"):
            tolva.linalg.funmh(matrix, f)


def test_the_reduced_axis_cannot_be_cut(rng):
    def kinds(modes, term):
        return [modes.labels[label].kind for label in term]

    cut, whole, fixed = Modes.Kind.divisible, Modes.Kind.whole, Modes.Kind.fixed
    modes = op_of(tolva.elementwise("y = sum(x); z = x / y;", "x", "y z")._key).modes([ROWS])
    assert [kinds(modes, term) for term in modes.results] == [[cut, fixed], [cut, whole]]
    assert modes.labels[modes.results[0][1]].constant == 1
    modes = op_of(SELECTIVE._key).modes([*selective_arguments(rng, 2, 3, 4, 5), 0.0])
    assert [kinds(modes, term) for term in modes.results] == [[cut, whole, cut, fixed], [cut, cut, whole]]


def derivatives(function, arguments, directions):
    """Tangents, and the product of a Hessian with a vector in all four ways."""

    def loss(*values):
        return sum(result.sin().sum() for result in function(*values))

    def slope(*values):
        return func.jvp(loss, values, directions)[1]

    everything = tuple(range(len(arguments)))
    gradient = func.grad(loss, everything)
    return [
        func.jvp(function, arguments, directions)[1],
        func.jvp(gradient, arguments, directions)[1],
        func.vjp(gradient, *arguments)[1](directions),
        func.grad(slope, everything)(*arguments),
        func.jvp(slope, arguments, directions)[1],
    ]


def check_derivatives(ours, reference, rng, shapes):
    arguments, directions = (tuple(torch.tensor(rng.standard_normal(s)) for s in shapes) for _ in range(2))
    results = ours(*arguments)

    def widened(*values):
        return tuple(y + torch.zeros_like(like) for y, like in zip(reference(*values), results, strict=True))

    expected = derivatives(widened, arguments, directions)
    torch.testing.assert_close(derivatives(ours, arguments, directions), expected, rtol=1e-9, atol=1e-9)


def true_program(rng, sources, targets, length):
    """Without a detach, under which a Hessian is not symmetric."""
    while True:
        program = ReducingProgram(rng, sources, targets, length, smooth=True)
        if "detach" not in program.source and "surrogate" not in program.source:
            return program


@pytest.mark.parametrize("length", [1, 2, 3, 5, 8, 20])
def test_higher_derivatives_of_random_programs(rng, length):
    program = true_program(rng, "abc", "yz", length)
    kernel = tolva.elementwise(program.source, "a b c", "y z")

    def reference(a, b, c):
        values = program(a=a, b=b, c=c)
        return values["y"], values["z"]

    check_derivatives(kernel, reference, rng, [(3, length), (length,), (3, 1)])


@pytest.mark.parametrize("length", [1, 2, 5])
def test_higher_derivatives_of_random_scans(rng, length):
    program = true_program(rng, "xpvw", "yvw", length)
    kernel = tolva.scan(program.source + "total = sin(total) + sum(y);", "x", "p", "v w total", "y")

    def reference(x, p, v, w, total):
        rows = []
        for row in x:
            now = program(x=row, p=p, v=v, w=w)
            rows.append(now["y"] + torch.zeros_like(row[:, :1]))
            v, w = now["v"], now["w"]
            total = total.sin() + (now["y"] + torch.zeros_like(row)).sum(-1, True)
        return torch.stack(torch.broadcast_tensors(*rows)), v, w, total

    def ours(x, p, v, w, total):
        return kernel(x, p=p, v=v, w=w, total=total)

    check_derivatives(ours, reference, rng, [(9, 2, length), (2, 1), (length,), (), (2, 1)])


def test_torch_maps_and_compiles(torch_device, rng):
    x, w = (torch.tensor(rng.standard_normal(shape), device=torch_device) for shape in [(3, 4, 5), (5, 4)])
    ours, expected = (
        func.vmap(func.grad(lambda x, w, f=f: f(x, w)[0].sin().sum(), (0, 1)), 1)(x, w)
        for f in (lambda x, w: [RMS_NORM(x, w)], rms_norm)
    )
    torch.testing.assert_close(ours, expected)

    def loss(x, dt, b, c, a):
        return SELECTIVE(x, dt, b, c, A=a)[0].sin().sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [(2, 11, 20, 4), (3, 19, 6, 5)]:
        arrays = selective_arguments(rng, *sizes)
        leaves = [torch.tensor(array, device=torch_device, requires_grad=True) for array in arrays]
        expected = torch.autograd.grad(selective(*leaves, 0)[0].sin().sum(), leaves)
        torch.testing.assert_close(torch.autograd.grad(compiled(*leaves), leaves), expected)


def test_the_example_learns_to_copy(monkeypatch, capsys):
    options = ["--length", "12", "--symbols", "2", "--updates", "120"]
    monkeypatch.setattr(sys, "argv", ["selective_copying.py", *options])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "selective_copying.py"), run_name="__main__")
    assert float(capsys.readouterr().out.partition("accuracy ")[2].partition("%")[0]) >= 85
