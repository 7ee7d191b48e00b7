"""Tests that need four devices. test_devices.py runs them in a process that has those."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tolva
from families import FAMILIES, matrices
from jax_cases import CASES, assert_same

#: The axis of the first operand along which each case falls apart.
BATCH_AXES = {
    "basic": 1,
    "chain": 0,
    "epilogue": 0,
    "elementwise": 0,
    "scan": 1,
    "padded scan": 0,
    "reduction": 0,
    "reducing scan": 0,
    "eigh": 0,
    "sparse": 1,
}
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


def make_mesh(kind, other=None):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, other or kind))


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def with_gradients(f):
    def run(*operands):
        result, pull_back = jax.vjp(f, *operands)
        return result, pull_back(result * result)

    return run


def collectives(function, *operands):
    text = jax.jit(function).lower(*operands).compile().as_text()
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


@pytest.mark.parametrize("name", BATCH_AXES)
def test_a_sharded_batch_axis_stays_sharded(name, mesh, rng):
    case, operands = CASES[name], CASES[name].draw(rng)
    expected = jax.jit(with_gradients(case.reference))(*operands)
    spec = [None] * BATCH_AXES[name] + ["x"]
    sharded = [put(operands[0], mesh, *spec), *(put(x, mesh) for x in operands[1:])]
    if name == "chain":
        sharded[2] = put(operands[2], mesh, "x")
    with set_mesh(mesh):
        assert collectives(case.ours, *sharded) == set()
        assert collectives(with_gradients(case.ours), *sharded) <= {"all-reduce"}
        result, gradients = jax.jit(with_gradients(case.ours))(*sharded)
    assert_same((result, gradients), expected)
    assert 2 * result.addressable_shards[0].data.size == result.size
    assert gradients[0].sharding.is_equivalent_to(sharded[0].sharding, operands[0].ndim)


@pytest.mark.parametrize("name", ["basic", "scan", "svd", "sparse"])
def test_a_sharded_axis_of_vmap(name, mesh, rng):
    case, operands = CASES[name], CASES[name].draw(rng, batch=(4,))
    expected = jax.jit(jax.vmap(with_gradients(case.reference)))(*operands)
    sharded = [put(x, mesh, ("x", "y")) for x in operands]
    with set_mesh(mesh):
        assert collectives(jax.vmap(with_gradients(case.ours)), *sharded) == set()
        assert_same(jax.jit(jax.vmap(with_gradients(case.ours)))(*sharded), expected)


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("chain", [P(None, "y"), P(None, "x"), P("y", "x")]),
        ("diagonal", [P("x", "y"), P("y")]),
        ("epilogue", [P("y", "x"), P("x"), P("y")]),
        ("scan", [P("x", "y"), P()]),
        ("reduction", [P("x", "y"), P("y")]),
        ("reducing scan", [P("x", None, "y"), P("y")]),
        ("sparse", [P("x"), P()]),
    ],
)
def test_any_other_axis_may_be_sharded(name, specs, mesh, rng):
    case, operands = CASES[name], CASES[name].draw(rng)
    if name == "chain":
        operands = [rng.standard_normal(shape) for shape in [(4, 2, 6), (6, 4), (4, 4)]]
    expected = jax.jit(with_gradients(case.reference))(*operands)
    sharded = [put(x, mesh, *spec) for x, spec in zip(operands, specs, strict=True)]
    assert_same(case.ours(*sharded), expected[0])
    with set_mesh(mesh):
        assert_same(jax.jit(with_gradients(case.ours))(*sharded), expected)


def test_a_sharded_sum_is_summed_in_place(mesh, rng):
    a, b = rng.standard_normal((3, 8)), rng.standard_normal((8, 5))
    sharded = put(a, mesh, None, "x"), put(b, mesh, "x")
    assert collectives(lambda a, b: tolva.einsum("ij,jk", a, b), *sharded) == {"all-reduce"}
    assert_same(tolva.einsum("ij,jk", *sharded), a @ b)
    assert_same(tolva.einsum("ij,jk", sharded[0] > 0, sharded[1] > 0), (a > 0) @ (b > 0))


def test_a_sharded_matrix_is_gathered_to_be_decomposed(mesh, rng):
    a = rng.standard_normal((2, 4, 4))
    values = tolva.linalg.svdvals(put(a, mesh, "x", "y"))
    assert_same(values, np.linalg.svd(a, compute_uv=False))
    assert values.addressable_shards[0].data.shape == (1, 4)


@pytest.mark.parametrize("name", ["basic", "epilogue", "scan", "sparse"])
@pytest.mark.parametrize("options", [{}, {"check_vma": False}, {"axis_names": {"x"}}], ids=str)
def test_shard_map_with_operands_that_do_not_vary(name, options, rng):
    mesh, case = make_mesh(AxisType.Auto), CASES[name]
    operands = [case.draw(rng, batch=(2,))[0], *case.draw(rng)[1:]]
    expected = with_gradients(lambda x, *rest: jnp.stack([case.reference(one, *rest) for one in x]))
    ours = jax.shard_map(
        lambda x, *rest: case.ours(x[0], *rest)[None],
        mesh=mesh,
        in_specs=(P("x"), *[P()] * len(operands[1:])),
        out_specs=P("x"),
        **options,
    )
    assert_same(jax.jit(with_gradients(ours))(*operands), jax.jit(expected)(*operands))
    if not options:
        assert_same(ours(*operands), expected(*operands)[0])


def test_a_mesh_with_axes_of_both_kinds(rng):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Auto), CASES["basic"]
    a, b = case.draw(rng)
    expected = with_gradients(case.reference)(a, b)
    with set_mesh(mesh):
        assert_same(jax.jit(with_gradients(case.ours))(put(a, mesh, "x", "y"), put(b, mesh, "y")), expected)


def test_an_explicit_axis_within_a_shard_map(rng):
    mesh, case = make_mesh(AxisType.Explicit), CASES["elementwise"]
    x, beta = rng.standard_normal((4, 2, 3)), rng.standard_normal(3)
    expected = with_gradients(case.reference)(x, beta)
    ours = jax.shard_map(case.ours, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    with set_mesh(mesh):
        assert_same(jax.jit(with_gradients(ours))(put(x, mesh, "x", "y"), put(beta, mesh)), expected)


def test_shard_map_knows_that_a_result_varies():
    wrong = jax.shard_map(
        CASES["basic"].ours, mesh=make_mesh(AxisType.Auto), in_specs=(P(), P("x")), out_specs=P()
    )
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(wrong)(jnp.ones((4, 2), complex), jnp.ones(8))


def test_an_exported_program_for_several_devices(rng):
    case, operands = CASES["basic"], CASES["basic"].draw(rng)
    sharded = [put(x, make_mesh(AxisType.Auto), "x") for x in operands]
    allowed = [jax.export.DisabledSafetyCheck.custom_call("tolva")]
    exported = jax.export.export(jax.jit(case.ours), disabled_checks=allowed)(*sharded)
    assert_same(jax.jit(exported.call)(*sharded), case.reference(*operands))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_stays_on_the_host_device_of_its_operands(name):
    second, values, family = jax.devices()[1], matrices(2, 4), FAMILIES[name]
    result = family.run(jax.device_put(values, second))
    assert (result.committed, result.devices()) == (True, {second})
    family.check(result, values)
    with jax.default_device(second):
        result = family.run(jnp.asarray(values))
    assert (result.committed, result.devices()) == (False, {second})


def test_a_committed_operand_decides_the_device():
    second = jax.devices()[1]
    assert tolva.einsum(",i,i", 2.0, jnp.ones(3), jax.device_put(jnp.ones(3), second)).devices() == {second}
