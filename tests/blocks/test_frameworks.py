"""Derivatives and transforms. The reference is the framework's own einsum, or finite differences."""

import numpy as np
import pytest

import tolva
from backends import get_backend, parameters
from block_cases import dense, moved, random_tensor
from tolva import blocks
from tolva._arrays import gather

MODE = {0: 2, 1: 1, 2: 0}
DIAGONAL = {(0, 0): (3, 2), (1, 1): (2, 2), (2, 2): (2, 2), (3, 1): (1, 2)}


def grouped(rng):
    return blocks.tensor({key: rng.standard_normal(shape) for key, shape in DIAGONAL.items()})


def through_decompositions(t, max_rank=None):
    u, s, vh, _ = blocks.svd(t, 1, max_rank)
    q, r = blocks.qr(t, 1)
    return (tolva.einsum("ak,k,k,kb->ab", u, s, s, vh) + tolva.einsum("ak,kb,kb->ab", q, r, r)).to_dense()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("equation", ["ab,bc,cd->ad", "aab,cb->c", "ab,cb->", "ab->aa"])
def test_torch_derivatives(torch, torch_device, rng, equation, dtype):
    terms = equation.partition("->")[0].split(",")
    tensors = [random_tensor(rng, [MODE] * len(term), dtype, 0.8) for term in terms]
    arrays = [torch.tensor(t.data, device=torch_device, requires_grad=True) for t in tensors]

    def function(first, *others):
        operands = [tensors[0].with_data(first).conj(), *map(blocks.Tensor.with_data, tensors[1:], others)]
        if others:
            operands[-1] = operands[-1].to_dense()
        result = tolva.einsum(equation, *operands)
        return (result.data, result.norm()) if isinstance(result, blocks.Tensor) else result

    assert torch.autograd.gradcheck(function, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, arrays, fast_mode=True)


def test_torch_conjugate_views_in_tiles(torch, torch_device, rng):
    host = random_tensor(rng, [{0: 14, 1: 20}] * 2, "complex128", 1)
    t = host.with_data(torch.tensor(host.data, device=torch_device, requires_grad=True))
    matrix = torch.tensor(dense(host), requires_grad=True)
    tolva.einsum("ab,cb->ac", t.conj(), t).data.sum().imag.backward()
    torch.einsum("ab,cb->ac", matrix.conj(), matrix).sum().imag.backward()
    np.testing.assert_allclose(dense(t.with_data(t.data.grad.cpu().numpy())), matrix.grad, atol=1e-12)


@pytest.mark.parametrize("scale", [0, 1e-300, 1e-150, 1, 1e150, 1e300])
def test_the_gradient_of_the_norm_over_the_whole_range(torch, scale):
    direction = torch.tensor([0.6, 0.8j], dtype=torch.complex128)
    data = (scale * direction).requires_grad_()
    norm = blocks.tensor({(0,): data}).norm()
    torch.testing.assert_close(torch.autograd.grad(norm, data, retain_graph=True)[0], direction * (scale > 0))
    if 1e-150 <= scale <= 1e150:
        torch.testing.assert_close(torch.autograd.grad(norm**2, data)[0] / scale, 2 * direction)


def test_gradients_on_each_device(device_backend, rng):
    """The stand-in has no framework, so this applies the derivative's Op itself."""
    host = random_tensor(rng, [{0: 14, 1: 3}] * 2, "complex128", 1)
    data, op = device_backend.array(host.data), tolva.plan("ab,bc->ac", host, host)._contraction.op
    derivative = op.vjp([host.data] * 2, [True, True], [True])
    gradients = gather("test", [data] * len(derivative.sources)).apply(derivative.op)
    m = dense(host)
    for gradient, expected in zip(gradients, [m @ m.conj().T, m.conj().T @ m], strict=True):
        np.testing.assert_allclose(dense(host.with_data(gradient), device_backend), expected, atol=1e-12)


@pytest.mark.parametrize("max_rank", [None, 3])
def test_torch_decompositions(torch, torch_device, rng, max_rank):
    t = grouped(rng)
    parts = [torch.tensor(block, device=torch_device, requires_grad=True) for block in t.blocks.values()]

    def function(*parts):
        return through_decompositions(blocks.tensor(dict(zip(t.blocks, parts, strict=True))), max_rank)

    assert torch.autograd.gradcheck(function, parts, check_forward_ad=True, fast_mode=True)
    expected = torch.autograd.grad(function(*parts).sum(), parts[0])[0]
    torch.testing.assert_close(torch.func.grad(lambda *x: function(*x).sum())(*parts), expected)
    if max_rank is None:
        torch.testing.assert_close(torch.vmap(function)(*(x[None] for x in parts))[0], function(*parts))


def test_torch_transforms(torch, rng):
    t = moved(random_tensor(rng, [MODE] * 2, share=1), get_backend("torch-cpu"))

    def function(data):
        u = t.with_data(data.sin())
        return (2 * tolva.einsum("ab,bc->ac", u, t) - u).to_dense().cos()

    stack = torch.stack([t.data, 2 * t.data])
    expected = torch.stack([function(row) for row in stack])
    torch.testing.assert_close(torch.vmap(function)(stack), expected)
    torch.testing.assert_close(torch.compile(function, backend="eager")(t.data), expected[0])


@pytest.fixture(params=parameters("jax-cpu", "jax-cuda"))
def jax_backend(request):
    return get_backend(request.param)


def test_jax_transforms(jax_backend, rng):
    jax = jax_backend.jax
    t, u = (moved(random_tensor(rng, [MODE] * 2, "complex128", 0.8), jax_backend) for _ in range(2))
    assert jax.tree.leaves(t) == [t.data]

    def loss(t, u):
        return (tolva.einsum("ab,cb,cd->ad", t, u.conj(), t) + t).norm()

    def reference(t, u):
        t, u = t.to_dense(), u.to_dense()
        return jax.numpy.linalg.norm(t @ u.conj().T @ t + t)

    def transformed(f):
        stack = jax.tree.map(lambda x: jax.numpy.stack([x, 2 * x]), t)
        gradients = jax.vmap(jax.grad(f, (0, 1)), (0, None))(stack, u)
        nested = jax.vmap(lambda x: jax.vmap(lambda y: f(x, y))(stack))(stack)
        return gradients, nested, jax.jvp(f, (t, u), (t, u))

    results, expected = (jax.jit(lambda f=f: transformed(f))() for f in (loss, reference))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-11), results, expected)


def test_jax_scan_and_stacked_data(jax_backend, rng):
    jax = jax_backend.jax
    t = moved(random_tensor(rng, [MODE] * 2, share=1), jax_backend)
    last, stack = jax.lax.scan(lambda x, _: (tolva.einsum("ab,bc->ac", x, t), x), t, length=2)
    np.testing.assert_allclose(last.to_dense(), np.linalg.matrix_power(dense(t, jax_backend), 3), atol=1e-12)
    with pytest.raises(ValueError, match=r"data must be 9 values, not of shape \(2, 9\)"):
        stack.norm()


def test_jax_decompositions(jax_backend, rng):
    jax, host = jax_backend.jax, grouped(rng)
    t, step = moved(host, jax_backend), host.with_data(rng.standard_normal(host.data.shape))
    for max_rank, wrap in [(None, jax.jit), (3, lambda f: f)]:
        gradient = wrap(jax.grad(lambda t, n=max_rank: through_decompositions(t, n).sum()))(t)
        ahead, behind = (through_decompositions(host + h * step, max_rank).sum() for h in (1e-6, -1e-6))
        assert np.asarray(gradient.data) @ step.data == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)
    stack = jax.tree.map(lambda x: x[None], t)
    np.testing.assert_allclose(
        jax.vmap(through_decompositions)(stack)[0], through_decompositions(host), atol=1e-12
    )
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda t: blocks.svd(t, 1, 3))(t)


def test_jax_keeps_zero_singular_values_with_and_without_jit(jax_backend):
    jax, t = jax_backend.jax, moved(blocks.tensor({(0, 0): [[2.0]], (1, 1): [[0.0]]}), jax_backend)

    def rebuilt(t):
        return tolva.einsum("ak,k,kb->", *blocks.svd(t, 1)[:3])

    for wrap in (jax.jit, lambda f: f):
        assert wrap(lambda t: blocks.svd(t, 1)[1])(t).data.tolist() == [2, 0]
        np.testing.assert_allclose(wrap(jax.grad(rebuilt))(t).data, [1, 1])


def test_tensorflow(rng):
    tf = pytest.importorskip("tensorflow")
    host = grouped(rng)
    variables = {key: tf.Variable(block) for key, block in host.blocks.items()}

    def gradients(loss):
        with tf.GradientTape() as tape:
            value = loss(blocks.tensor(variables))
        return tape.gradient(value, variables)

    def loss(t):
        q, r = blocks.qr(2 * t - t, 1)
        return tolva.einsum("ak,kb,cb->ac", q, r, t).norm()

    expected = gradients(lambda t: tf.norm(tf.matmul(t.to_dense(), t.to_dense(), transpose_b=True)))
    for results in (gradients(loss), tf.function(lambda: gradients(loss))()):
        for key, gradient in results.items():
            np.testing.assert_allclose(gradient, expected[key], atol=1e-12)
