"""Each family in graphs, under tapes and in SavedModels, against TensorFlow's own operations."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tolva
from tolva import linalg, sparse

tf = pytest.importorskip("tensorflow")

DENSE = np.triu(np.arange(1.0, 10).reshape(3, 3))
MATRIX = sparse.matrix(DENSE)
SWISH = tolva.elementwise("y = x * sigmoid(beta * x);", "x beta", "y")
DECAY = tolva.scan("h = a * h + tanh(x); y = h;", "x", "a", "h", "y")
TOTAL = tolva.scan("h += x;", "x", "", "h", "h", axis=1)
SOFTMAX = tolva.elementwise("float e = exp(x - amax(x)); y = e / sum(e);", "x", "y")
ROW_TOTAL = tolva.scan("h += mean(x * x);", "x", "", "h", "h", axis=1)


def gram(x):
    return tf.matmul(x, x, transpose_b=True) + tf.eye(3, dtype=x.dtype)


def decay(x):
    return tf.scan(lambda h, step: tf.reduce_mean(x, 0) * h + tf.tanh(step), x, tf.zeros_like(x[0]))


def lengths_from(x):
    return tf.math.count_nonzero(x[:, 0] > -0.5, 1)


def with_values(x):
    return MATRIX.with_data(tf.reshape(x[0, :2], [6]))


def dense_with_values(x):
    return tf.scatter_nd(np.argwhere(DENSE), tf.reshape(x[0, :2], [6]), [3, 3])


#: Of x with shape [batch, 3, 3]: by tolva, and by TensorFlow.
CASES = {
    "chain": (
        lambda x: tolva.einsum("bij,bjk,blk->bil", x, x, x),
        lambda x: x @ x @ tf.linalg.matrix_transpose(x),
    ),
    "epilogue": (
        lambda x: tolva.einsum("bij,bjk->bik", x, x, alpha=0.5, epilogue=SWISH.bind(x[0, 0])),
        lambda x: (y := 0.5 * x @ x) * tf.sigmoid(x[0, 0] * y),
    ),
    "tensordot": (lambda x: tolva.tensordot(x, x[0], 1), lambda x: tf.tensordot(x, x[0], 1)),
    "elementwise": (lambda x: SWISH(x, 1.5), lambda x: x * tf.sigmoid(1.5 * x)),
    "softmax": (SOFTMAX, tf.nn.softmax),
    "scan of rows": (lambda x: ROW_TOTAL(x)[0], lambda x: tf.cumsum(tf.reduce_mean(x * x, -1, True), 1)),
    "scan": (lambda x: DECAY(x, a=tf.reduce_mean(x, 0))[0], decay),
    "padded scan": (
        lambda x: TOTAL(x, lengths=lengths_from(x))[0],
        lambda x: tf.cumsum(x, 1) * tf.sequence_mask(lengths_from(x), 3, x.dtype)[..., None],
    ),
    "eigvalsh": (lambda x: linalg.eigvalsh(gram(x)), lambda x: tf.linalg.eigh(gram(x))[0]),
    "eigh": (lambda x: linalg.eigh(gram(x))[1] ** 2, lambda x: tf.linalg.eigh(gram(x))[1] ** 2),
    "svdvals": (linalg.svdvals, lambda x: tf.linalg.svd(x)[0]),
    "logmh": (
        lambda x: linalg.logmh(gram(x)),
        lambda x: tf.einsum("bik,bk,bjk->bij", (e := tf.linalg.eigh(gram(x)))[1], tf.math.log(e[0]), e[1]),
    ),
    "sparse": (
        lambda x: sparse.linear(x, with_values(x), x[0, 2], "silu"),
        lambda x: tf.nn.silu(x @ tf.transpose(dense_with_values(x)) + x[0, 2]),
    ),
    "to_dense": (lambda x: with_values(x).to_dense(), dense_with_values),
}
ANY_BATCH = [tf.TensorSpec([None, 3, 3], "float64")]


def draw(rng, batch):
    return tf.constant(rng.uniform(-1, 1, (batch, 3, 3)))


def with_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.reduce_sum(tf.sin(y + 0.3))
    return y, tape.gradient(loss, x)


def assert_all_close(ours, theirs):
    for result, expected in zip(ours, theirs, strict=True):
        assert_allclose(result, expected, rtol=1e-8, atol=1e-9, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_for_any_batch(rng, name):
    ours, theirs = CASES[name]
    tape_inside = tf.function(lambda x: with_gradient(ours, x), ANY_BATCH, autograph=False)
    tape_outside = tf.function(ours, ANY_BATCH, autograph=False)
    for x in draw(rng, 1), draw(rng, 20):
        expected = with_gradient(theirs, x)
        assert_all_close(with_gradient(ours, x), expected)
        assert_all_close(tape_inside(x), expected)
        assert_all_close(with_gradient(tape_outside, x), expected)
    graph = tape_outside.get_concrete_function().graph
    assert graph.outputs[0].shape.as_list()[1:] == expected[0].shape[1:]
    assert "TolvaOp" in {node.type for node in graph.get_operations()}


@pytest.mark.parametrize("name", ["chain", "epilogue", "softmax", "eigh", "logmh", "sparse"])
def test_second_derivatives_in_both_modes(rng, name):
    def slope(x):
        return with_gradient(CASES[name][0], x)[1]

    x, direction, step = draw(rng, 2), draw(rng, 2), 1e-6
    expected = (slope(x + step * direction) - slope(x - step * direction)) / (2 * step)
    with tf.autodiff.ForwardAccumulator(x, direction) as accumulator, tf.GradientTape() as tape:
        tape.watch(x)
        gradient = slope(x)
    assert_allclose(accumulator.jvp(gradient), expected, atol=1e-5)
    assert_allclose(tape.gradient(gradient, x, direction), expected, atol=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [tolva.elementwise("y = sum(x) + b;", "x b", "y"), tolva.scan("y = sum(x) + b;", "x b", "", "", "y")],
    ids=["elementwise", "scan"],
)
def test_a_result_is_as_narrow_as_an_operand_of_unknown_width_turns_out(kernel):
    """TensorFlow folds a static shape into the graph."""

    @tf.function(input_signature=[tf.TensorSpec([2, None])], autograph=False)
    def total(b):
        y = kernel(tf.ones((2, 5)), b)
        return tf.reduce_sum(y) / tf.cast(tf.size(y), y.dtype)

    assert [float(total(tf.ones((2, width)))) for width in (5, 1)] == [6, 6]


def test_a_saved_model_runs_and_has_gradients_in_a_new_process(rng, tmp_path):
    def total(side):
        return lambda x: sum(tf.reduce_sum(tf.cos(case[side](x))) for case in CASES.values())

    module, x = tf.Module(), draw(rng, 10)
    module.total = tf.function(total(0), ANY_BATCH, autograph=False)
    tf.saved_model.save(module, tmp_path / "model")
    np.savez(tmp_path / "values", x, *with_gradient(total(1), x))
    load = """
import numpy as np, tensorflow as tf, tolva.tensorflow
x, y, gradient = map(tf.Variable, np.load("values.npz").values())
model = tf.saved_model.load("model")
with tf.GradientTape() as tape:
    result = model.total(x)
    loss = tf.sin(result + 0.3)
np.testing.assert_allclose(result, y)
np.testing.assert_allclose(tape.gradient(loss, x), gradient, atol=1e-9)
"""
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)


@pytest.mark.parametrize("way", ["eager", "tape inside", "tape outside"])
def test_a_result_that_is_not_used_has_no_gradient(way):
    """Zeros in its place would count as a use of the values, and so give NaN at a tie."""

    def projector(a):
        vectors = linalg.eigh(a)[1][:, :2]
        return (vectors @ tf.transpose(vectors))[0, 2]

    def gradient(a):
        return with_gradient(tf.function(projector) if way == "tape outside" else projector, a)[1]

    a = tf.linalg.diag([1.0, 1, 2])
    result = (tf.function(gradient) if way == "tape inside" else gradient)(a)
    assert_allclose(result, np.cos(0.3) * np.array([[0, 0, -0.5], [0, 0, 0], [-0.5, 0, 0]]), atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_a_seed_of_zeros_gives_zeros(wrap):
    def derivatives(x):
        with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, tf.zeros_like(x)) as accumulator:
            tape.watch(x)
            y = tolva.einsum("i,i->i", x, x)
        return tape.gradient(y, x, tf.zeros_like(y)), accumulator.jvp(y)

    assert_all_close(wrap(derivatives)(tf.ones(2)), np.zeros((2, 2), np.float32))


def test_unknown_extents_that_must_equal_different_known_ones(rng):
    a, b = rng.normal(size=(3, 5, 2)), rng.normal(size=(5, 2, 4))
    signature = [tf.TensorSpec([None, None, 2], "float64"), tf.TensorSpec([5, None, None], "float64")]
    product = tf.function(lambda a, b: tolva.tensordot(a, b, 2), signature, autograph=False)
    assert product.get_concrete_function().outputs[0].shape.as_list() == [None, None]
    assert_allclose(product(a, b), np.tensordot(a, b, 2))


def test_zeros_that_are_watched_count():
    x, seed = tf.Variable([1.0, 2.0]), tf.zeros(2)
    with tf.GradientTape() as outer:
        outer.watch(seed)
        with tf.GradientTape() as inner:
            y = tolva.einsum("i,i->i", x, x)
        gradient = inner.gradient(y, x, seed)
    assert outer.gradient(gradient, seed).numpy().tolist() == [2, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tolva.einsum("ij,ij", x, tf.transpose(x)),
        lambda x: SWISH(x, tf.transpose(x)),
        linalg.eigh,
        lambda x: MATRIX @ x,
        lambda x: SWISH(tf.cast(x, tf.complex64), 1.0),
    ],
)
def test_errors_are_the_same_when_traced(function):
    with pytest.raises((TypeError, ValueError)) as eager:
        function(tf.ones((2, 3)))
    with pytest.raises(eager.type) as traced:
        tf.function(function, autograph=False)(tf.ones((2, 3)))
    assert str(traced.value) == str(eager.value)


def test_unknown_extents_are_checked_when_the_graph_runs():
    traced = tf.function(lambda x: MATRIX @ x, [tf.TensorSpec([None, None], "float64")])
    assert_allclose(traced(np.eye(3)), DENSE)
    with pytest.raises(tf.errors.InvalidArgumentError, match="matmul: "):
        traced(np.eye(4))


def test_xla_is_refused_when_traced():
    with pytest.raises(NotImplementedError, match="jit_compile=False"):
        tf.function(lambda x: SWISH(x, 1.0), jit_compile=True).get_concrete_function(tf.ones(2))


def test_subnormal_numbers_are_kept():
    traced = tf.function(lambda x: tolva.einsum("i,i->i", x, x))
    assert traced(tf.fill([4], 2.0**-70)).numpy().view(np.int32).tolist() == [2**9] * 4


def test_a_large_result_keeps_its_memory_while_it_lives():
    rows, columns = np.arange(2048.0), np.arange(2100.0)
    outer = tf.function(lambda scale: tolva.einsum("i,j->ij", scale * rows, columns)[None])
    first = outer(tf.constant(1.0, tf.float64))
    for scale in 2.0, 3.0, 4.0:  # Each may take over the memory of the one before.
        found = outer(tf.constant(scale, tf.float64)).numpy()[0]
        assert np.array_equal(found, np.outer(scale * rows, columns))
    assert np.array_equal(first.numpy()[0], np.outer(rows, columns))


def test_the_way_for_a_gpu(rng, monkeypatch):
    from tolva._arrays.tensorflow import op

    monkeypatch.setattr(op, "_runs_on_gpu", lambda: True)
    (ours, theirs), x = CASES["chain"], draw(rng, 2)
    traced = tf.function(ours, ANY_BATCH, autograph=False)
    assert "EagerPyFunc" in {node.type for node in traced.get_concrete_function().graph.get_operations()}
    assert_all_close(with_gradient(traced, x), with_gradient(theirs, x))
    assert_all_close(tf.function(lambda x: with_gradient(ours, x))(x), with_gradient(theirs, x))


def test_the_keras_example_learns(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "keras_sparse_scan.py", run_name="__main__")
    assert int(capsys.readouterr().out.split("%")[0].split()[-1]) >= 90
