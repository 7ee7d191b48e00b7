"""Code of a user's own that copies or averages sparse layers never puts values on the wrong pattern."""

import copy
import io
import pickle

import numpy as np
import pytest

import tolva

torch = pytest.importorskip("torch")
nn = torch.nn
as_vector, from_vector = nn.utils.parameters_to_vector, nn.utils.vector_to_parameters

CAN_WATCH = hasattr(torch._C, "_storage_Use_Count")
# As many entries in other places.
FIRST, SECOND = [[1.0, 0, 2], [0, 3, 0]], [[0, 5.0, 0], [6, 0, 7]]


@pytest.fixture
def make(torch_device):
    def make(weight, scale=1):
        return tolva.torch.SparseLinear(scale * torch.tensor(weight), torch.zeros(2)).to(torch_device)

    return make


def dense(layer):
    values = layer.weight_values
    return layer(torch.eye(3, dtype=values.dtype, device=values.device)).T.tolist()


def stored(layer):
    torch.save(layer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def each(step):
    def run(ours, theirs):
        for e, p in zip(ours, theirs, strict=True):
            step(e, p)

    return run


#: Each moves its first parameters half way to its second.
BLENDS = {
    "mul_ and add_": each(lambda e, p: e.data.mul_(0.5).add_(p.data, alpha=0.5)),
    "lerp_": each(lambda e, p: e.lerp_(p, 0.5)),
    "copy_": each(lambda e, p: e.copy_(0.5 * e + p / 2)),
    "sub_": each(lambda e, p: e.detach().sub_((e - p) * 0.5)),
    "data": each(lambda e, p: setattr(e, "data", torch.lerp(e.data, p.data, 0.5))),
    "operators": each(lambda e, p: e.data.__imul__(0.5).__iadd__(0.5 * p.detach().clone())),
    "item": each(lambda e, p: e.data.__setitem__(slice(None), (e.data + p.data.double()) / 2)),
    "out": each(lambda e, p: torch.lerp(e, p, 0.5, out=e.data)),
    "foreach": lambda ours, theirs: torch._foreach_lerp_(ours, theirs, 0.5),
    "foreach, in steps": lambda e, p: torch._foreach_add_(e, torch._foreach_sub(p, e), alpha=0.5),
    "reshaped": each(lambda e, p: e.view(1, -1).lerp_(p.reshape(-1, 1).T, 0.5)),
    "in parts": each(
        lambda e, p: [x.lerp_(y, 0.5) for x, y in zip(e.split(2), (p[:2], p[2:]), strict=False)]
    ),
    "stacked": each(lambda e, p: e.copy_(torch.stack([e, p]).mean(0))),
    "stacked last": each(lambda e, p: e.copy_(torch.stack([e, p], dim=-1).sum(-1) / 2)),
    "summed": each(lambda e, p: e.copy_(torch.zeros_like(e).add_(e).add_(p) / 2)),
    "as vectors": lambda e, p: from_vector((as_vector(e) + as_vector(p)) / 2, e),
}


COMPILED = ["mul_ and add_", "copy_", "foreach", "stacked"]
if torch.__version__ >= (2, 11):  # Earlier ones break the graph at a view, and then refuse a write to it.
    COMPILED.append("reshaped")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize(
    ("blend", "is_compiled"), [*((x, False) for x in BLENDS), *((x, True) for x in COMPILED)]
)
@torch.no_grad()
def test_a_moving_average_of_parameters(make, blend, is_compiled):
    average, update = make(FIRST), compiled(BLENDS[blend]) if is_compiled else BLENDS[blend]
    update(list(average.parameters()), list(make(FIRST, 3).parameters()))
    assert dense(average) == (2 * np.array(FIRST)).tolist()
    with pytest.raises(ValueError, match="two patterns were mixed"):
        update(list(average.parameters()), list(make(SECOND).parameters()))
    with pytest.raises(ValueError, match="two patterns were mixed"):
        dense(average)


COPIES = {
    "copy_": each(lambda e, p: e.copy_(p)),
    "data": each(lambda e, p: e.data.copy_(p.data.cpu())),
    "assigned": each(lambda e, p: setattr(e, "data", p.detach().clone())),
    "foreach": lambda ours, theirs: torch._foreach_copy_(ours, theirs),
    "reshaped": each(lambda e, p: e.view(1, -1).copy_(p.unsqueeze(0))),
    "as a vector": lambda ours, theirs: from_vector(as_vector(theirs), ours),
}


@pytest.mark.parametrize("way", COPIES)
@torch.no_grad()
def test_a_copy_of_parameters_brings_their_pattern(make, way):
    layer, sharing = make(FIRST), make(SECOND)
    sharing.load_state_dict(layer.state_dict(), assign=True)
    COPIES[way](list(layer.parameters()), list(make(SECOND).parameters()))
    assert dense(layer) == dense(copy.deepcopy(layer)) == SECOND
    assert dense(sharing) == FIRST
    wider = tolva.torch.SparseLinear(torch.eye(2, 4).index_fill(1, torch.tensor(0), 1)).to(layer.bias.device)
    with pytest.raises(ValueError, match=r"the values are of one of shape \(2, 4\)"):
        COPIES[way]([layer.weight_values], [wider.weight_values])


@torch.no_grad()
def test_a_shadow_copy_keeps_its_pattern(make):
    layer = make(FIRST)
    shadow = layer.weight_values.detach().clone()
    layer.load_state_dict(make(SECOND).state_dict())
    with pytest.raises(ValueError, match="two patterns were mixed"):
        shadow.lerp_(layer.weight_values, 0.1)
    assert dense(layer) == SECOND
    layer.weight_values.copy_(shadow)
    assert dense(layer) == FIRST


def test_values_of_another_pattern_are_not_used(make):
    layer, other = make(FIRST), make(SECOND)
    x = torch.ones(3, device=layer.bias.device)
    with pytest.raises(ValueError, match="made for another pattern"):
        torch.func.functional_call(layer, dict(other.named_parameters()), x)
    with pytest.raises(ValueError, match="made for another pattern"):
        compiled(lambda given: torch.func.functional_call(layer, given, x))(dict(other.named_parameters()))
    with pytest.raises(RuntimeError, match="not for these indices"):
        layer.load_state_dict(layer.state_dict() | dict(other.named_parameters()))
    layer.weight_values = nn.Parameter(other.weight_values)
    with pytest.raises(ValueError, match="made for another pattern"):
        layer(x)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("weight", [0.5, 0.25])
def test_an_average_of_stored_state_dicts(make, dtype, weight):
    def average(*layers):
        a, b = map(stored, layers)
        blend = {
            k: v.to(getattr(torch, dtype)).lerp(b[k].to(getattr(torch, dtype)), weight) for k, v in a.items()
        }
        return {k: blend[k] if v.is_floating_point() else v for k, v in a.items()}

    layer = make(SECOND)
    layer.load_state_dict(average(make(FIRST), make(FIRST, 5)))
    assert dense(layer) == ((1 + 4 * weight) * np.array(FIRST)).tolist()
    with pytest.raises(RuntimeError, match="two patterns were mixed"):
        layer.load_state_dict(average(make(FIRST), make(SECOND)))


def test_a_moving_average_in_a_state_dict(make):
    def update(source, steps):
        for _ in range(steps):
            for key, tensor in average.state_dict().items():
                if tensor.is_floating_point():
                    tensor.mul_(0.999).add_(source[key], alpha=0.001)

    average = make(FIRST)
    update(make(FIRST).state_dict(), 300)
    np.testing.assert_allclose(dense(average), FIRST, rtol=1e-4)
    update(make(SECOND).state_dict(), 1)
    with pytest.raises(ValueError, match="another pattern"):
        dense(average)
    with pytest.raises(RuntimeError, match="two patterns were mixed"):
        average.load_state_dict(average.state_dict())


@pytest.mark.parametrize("source", ["state_dict", "buffer"])
@pytest.mark.parametrize("export", [torch.from_dlpack, lambda x: torch.from_dlpack(torch.to_dlpack(x))])
def test_a_write_through_an_older_dlpack_array(make, source, export):
    layer = make(FIRST)
    held = export(layer.indices if source == "buffer" else layer.state_dict()["indices"])
    assert dense(layer) == dense(layer) == FIRST
    held[0] = 1
    with pytest.raises(ValueError, match="another pattern"):
        dense(layer)
    held[0] = 0
    del held
    assert dense(layer) == FIRST
    assert torch._C._is_cow_tensor(layer.indices) == CAN_WATCH


@pytest.mark.skipif(not CAN_WATCH, reason="this build of torch does not count the users of a storage")
def test_a_kept_state_dict_costs_one_comparison(make):
    layer = make(FIRST)
    torch.save(state := layer.state_dict(), io.BytesIO())
    assert dense(layer) == FIRST
    assert all(torch._C._is_cow_tensor(state[name]) for name in ("indices", "indptr", "format"))


@pytest.mark.parametrize("start", [FIRST, SECOND])
@pytest.mark.parametrize("from_file", [False, True])
def test_layers_that_share_assigned_values_see_a_write(make, start, from_file):
    source, sharing = make(FIRST), make(start)
    state = stored(source) if from_file else source.state_dict()
    sharing.load_state_dict(state, assign=True)
    state["weight_values"] *= 2
    assert dense(sharing) == (2 * np.array(FIRST)).tolist()
    for key, tensor in make(SECOND).state_dict().items():
        state[key].copy_(tensor)
    (later := make(FIRST)).load_state_dict(state, assign=True)
    assert dense(later) == SECOND
    with pytest.raises(ValueError, match="another pattern"):
        dense(sharing)
    sharing.load_state_dict(sharing.state_dict())
    assert dense(sharing) == SECOND


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_optimizers_treat_the_values_as_any_parameter(make, kind, options):
    layer = make(FIRST)
    twin = nn.Parameter(layer.state_dict()["weight_values"].clone())
    more = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(
        [layer.weight_values, twin], 0.1, weight_decay=0.1, **more, **options
    )
    for weight in FIRST, SECOND, SECOND:
        layer.load_state_dict(make(weight).state_dict() | {"weight_values": twin.detach()})
        layer.weight_values.grad, twin.grad = torch.ones_like(twin), torch.ones_like(twin)
        nn.utils.clip_grad_norm_([layer.weight_values, twin], 1)
        optimizer.step()
        assert layer.weight_values.tolist() == twin.tolist()
    remade = type(layer.weight_values)(twin.data, requires_grad=False)
    assert isinstance(remade, nn.Parameter)
    assert not remade.requires_grad


def test_a_gradient_by_the_values_leaves_subclasses_on(make):
    layer, seen = make(FIRST), []
    y = layer(torch.ones(3, device=layer.bias.device))
    y.register_hook(lambda _: seen.append(torch._C._is_torch_function_enabled()))
    gradients = torch.autograd.grad(y.sum(), [layer.weight_values, layer.bias])
    assert ([gradient.tolist() for gradient in gradients], seen) == ([[1, 1, 1], [1, 1]], [True])


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_compiled_optimizer(make, kind):
    layer, twin = make(FIRST), nn.Parameter(make(FIRST).state_dict()["weight_values"])
    steps = [getattr(torch.optim, kind)([p], 0.1, weight_decay=0.1).step for p in (layer.weight_values, twin)]
    torch.compiler.reset()
    for step in 2 * [torch.compile(steps[0], backend="aot_eager"), steps[1]]:
        layer.weight_values.grad, twin.grad = torch.ones_like(twin), torch.ones_like(twin)
        step()
    torch.testing.assert_close(layer.weight.to_dense()[torch.tensor(FIRST) != 0], twin)
    torch.compiler.reset()


@pytest.mark.parametrize("swaps", [False, True])
def test_the_mark_outlasts_conversions_and_loads(make, swaps):
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        layer, source = make(SECOND).share_memory().float().double().float(), make(FIRST)
        layer.load_state_dict(source.state_dict())
        detached = {name: parameter.detach() for name, parameter in source.named_parameters()}
        layer.load_state_dict(source.state_dict() | detached, assign=True)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert dense(layer) == FIRST
    with pytest.raises(ValueError, match="two patterns were mixed"):
        layer.weight_values.data.add_(make(SECOND).weight_values.data)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_of_marked_values_has_its_own_gradient(make, duplicate):
    values = make(FIRST).weight_values.detach().clone().requires_grad_()
    twin = duplicate(values)
    (2 * twin).sum().backward()
    assert (twin.grad.tolist(), values.grad) == ([2, 2, 2], None)


def test_the_values_keep_a_parameters_attributes(make):
    layer = make(FIRST)
    layer.weight_values.has_decay = False
    assert pickle.loads(pickle.dumps(layer)).weight_values.has_decay is False
    values = layer.weight_values.detach()
    if values.is_cuda:
        assert values.__cuda_array_interface__["shape"] == (3,)
    else:
        with pytest.raises(AttributeError, match="non-CUDA"):
            _ = values.__cuda_array_interface__


def test_a_state_dict_that_was_edited_by_hand(make):
    layer = make(FIRST)
    state = make(SECOND).state_dict() | {"format": layer.state_dict()["format"]}
    with pytest.raises(RuntimeError, match=r"set format to torch.tensor\(\[1, 2, 3\]\)"):
        layer.load_state_dict(state)
    layer.load_state_dict(state | {"format": torch.tensor([1, 2, 3])})
    assert dense(layer) == SECOND


def test_a_state_dict_that_was_stored_in_eight_bits(make):
    layer, state = make(FIRST), make(SECOND).state_dict()
    layer.load_state_dict(
        {k: v.to(torch.float8_e4m3fn) if v.is_floating_point() else v for k, v in state.items()}
    )
    assert dense(layer) == SECOND


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="earlier compilers break the graph at a mark")
@torch.no_grad()
def test_an_average_of_one_pattern_is_one_graph(make):
    ours, theirs = (nn.ModuleList([make(FIRST, scale), make(SECOND, scale)]) for scale in (1, 3))

    def blend(ours, theirs):
        for e, p in zip(ours, theirs, strict=True):
            e.mul_(0.25).add_(p * 0.75 - e * 2)
        return theirs[0] * 2

    torch.compiler.reset()
    blend = torch.compile(blend, backend="aot_eager", fullgraph=True)
    doubled = blend(list(ours.parameters()), list(theirs.parameters()))
    assert [dense(layer) for layer in ours] == (2 * np.array([FIRST, SECOND])).tolist()
    ours[1].weight_values.copy_(doubled)
    assert dense(ours[1]) == (6 * np.array(FIRST)).tolist()


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="earlier compilers break the graph at a mark")
def test_a_penalty_on_the_values_is_one_graph(make):
    def penalty(p, q):
        return (
            as_vector([p, q]).norm() + (torch.stack([p, q])[1] ** 2).sum() + (1 - p.data.view(1, -1).T).sum()
        )

    values = make(FIRST).weight_values, make(SECOND).weight_values
    torch.compiler.reset()
    assert torch.compile(penalty, backend="eager", fullgraph=True)(*values) == penalty(*values)


@torch.no_grad()
def test_vectors_keep_the_place_of_each_layer(make):
    def average(*models):
        return torch.stack([as_vector(model.parameters()) for model in models]).mean(0)

    ours, theirs = (nn.ModuleList([make(FIRST, scale), make(SECOND, scale)]) for scale in (1, 3))
    swapped = nn.ModuleList([make(SECOND), make(FIRST)])
    from_vector(average(ours, theirs), swapped.parameters())
    assert [dense(layer) for layer in swapped] == (2 * np.array([FIRST, SECOND])).tolist()
    with pytest.raises(ValueError, match="two patterns were mixed"):
        from_vector(average(ours, nn.ModuleList([make(FIRST), make(FIRST)])), theirs.parameters())
    assert dense(theirs[0]) == FIRST


@torch.no_grad()
def test_a_sum_that_is_cleared_may_take_another_pattern(make):
    first, second = make(FIRST), make(SECOND)
    total = torch.zeros_like(first.weight_values).add_(first.weight_values)
    torch.save(total, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [1, 2, 3]
    second.weight_values.copy_(total.zero_().add_(second.weight_values, alpha=2))
    assert dense(second) == (2 * np.array(SECOND)).tolist()
    with pytest.raises(ValueError, match="two patterns were mixed"):
        first.weight_values.copy_(total)


@pytest.mark.parametrize("way", ["eager", "compiled", "mapped"])
@pytest.mark.parametrize("kind", ["parameters", "state_dict"])
def test_a_functional_call_with_an_average(make, kind, way):
    layer = make(FIRST)
    x = torch.eye(3, device=layer.bias.device)

    def call(state):
        return torch.func.functional_call(layer, state, x).T

    def blend(other):
        a, b = (
            dict(each.named_parameters()) if kind == "parameters" else stored(each) for each in (layer, other)
        )
        state = {k: (v + b[k]) / 2 if v.is_floating_point() else v for k, v in a.items()}
        return {k: v[None] for k, v in state.items()} if way == "mapped" else state

    run = {"eager": call, "compiled": compiled(call), "mapped": torch.vmap(call)}[way]
    assert run(blend(make(FIRST, 3))).squeeze().tolist() == (2 * np.array(FIRST)).tolist()
    with pytest.raises(ValueError, match="another pattern"):
        run(blend(make(SECOND)))


def test_a_state_that_fitted_one_layer_is_checked_again_for_another_shape(make):
    layer, wider = make(FIRST), make([[*row, 0] for row in FIRST])
    x = torch.ones(4, device=layer.bias.device)
    state = {name: tensor.to(x.device) for name, tensor in stored(layer).items()}
    assert torch.func.functional_call(layer, state, x[:3]).tolist() == [3, 3]
    with pytest.raises(ValueError, match="not for these indices"):
        torch.func.functional_call(wider, state, x)


def test_an_average_within_a_compiled_call(make):
    layer = make(FIRST)

    def call(ours, theirs):
        values = {"weight_values": ours.lerp(theirs, 0.5)}
        return torch.func.functional_call(layer, values, torch.eye(3, device=ours.device)).T

    call = compiled(call)
    assert call(layer.weight_values, make(FIRST, 3).weight_values).tolist() == (2 * np.array(FIRST)).tolist()
    with pytest.raises(ValueError, match="another pattern"):
        call(layer.weight_values, make(SECOND).weight_values)


def test_a_long_average_in_float32():
    """Each layer has another `format`, which rounding moves in its own way."""
    layers = [tolva.torch.SparseLinear(torch.eye(1, 40).roll(shift)) for shift in range(40)]
    source = torch.stack([layer.state_dict()["format"] for layer in layers]).float().numpy()
    average, decay = source.copy(), 0.9999
    for _ in range(20_000):
        average = decay * average + (1 - decay) * source
    assert abs(average / source - 1).max() > 1e-5
    tainted = decay * average + (1 - decay) * np.roll(source, 1, 0)
    for layer, own, other in zip(layers, average, tainted, strict=True):
        layer.load_state_dict(layer.state_dict() | {"format": torch.from_numpy(own)})
        with pytest.raises(RuntimeError, match="two patterns were mixed"):
            layer.load_state_dict(layer.state_dict() | {"format": torch.from_numpy(other)})


@pytest.mark.parametrize("weight", [SECOND, [[0, 5.0, 0], [0, 0, 7]]])
@torch.inference_mode()
def test_a_layer_that_is_made_and_loaded_in_inference_mode(make, weight):
    layer = make(FIRST)
    layer.load_state_dict(make(weight).state_dict())
    assert dense(layer) == dense(layer.double()) == weight


def parameters_of(layer):
    return dict(layer.named_parameters())


def saved_parameters_of(layer):
    return {name: tensor for name, tensor in layer.state_dict().items() if name in parameters_of(layer)}


MEETINGS = pytest.mark.parametrize(
    ("target", "source"), [(parameters_of, saved_parameters_of), (saved_parameters_of, parameters_of)]
)


@MEETINGS
def test_a_copy_between_a_state_dict_and_parameters_brings_the_pattern(make, target, source):
    a, b = make(FIRST), make(SECOND)
    with torch.no_grad():
        for name, tensor in target(a).items():
            tensor.copy_(source(b)[name])
    assert dense(a) == dense(b) == SECOND


@MEETINGS
@pytest.mark.parametrize("blend", ["mul_ and add_", "lerp_", "foreach"])
def test_a_blend_of_a_state_dict_and_parameters_needs_one_pattern(make, target, source, blend):
    def step(other):
        with torch.no_grad():
            ours, theirs = list(target(a).values()), list(source(other).values())
            if blend == "mul_ and add_":
                each(lambda e, p: e.mul_(0.5).add_(p, alpha=0.5))(ours, theirs)
            else:
                BLENDS[blend](ours, theirs)

    a, alike, unlike = make(FIRST), make(FIRST, 3), make(SECOND)
    step(alike)
    assert dense(a) == (2 * np.array(FIRST)).tolist()
    with pytest.raises(ValueError, match="two patterns were mixed"):
        step(unlike)


@pytest.mark.parametrize("source", [parameters_of, saved_parameters_of])
@pytest.mark.parametrize("assign", [False, True])
def test_values_that_are_loaded_without_indices_bring_their_pattern(make, source, assign):
    a, b = make(FIRST), make(SECOND)
    a.load_state_dict(source(b), strict=False, assign=assign)
    assert dense(a) == dense(b) == SECOND
    blend = {"weight_values": (b.weight_values + make(FIRST).weight_values) / 2}
    with pytest.raises(RuntimeError, match="need its indices too"):
        a.load_state_dict(blend, strict=False)
    assert dense(a) == SECOND
