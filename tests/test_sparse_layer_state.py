"""However state reaches a sparse layer, its values stay with their pattern."""

import copy
import pickle

import pytest

import tolva

torch = pytest.importorskip("torch")
nn = torch.nn

# As many entries in other places.
FIRST, SECOND = [[1.0, 0, 2], [0, 3, 0]], [[0, 5.0, 0], [6, 0, 7]]
FIRST_RESULT, SECOND_RESULT = [201, 30], [50, 706]


@pytest.fixture
def make(torch_device):
    return lambda weight, **options: tolva.torch.SparseLinear(torch.tensor(weight), **options).to(
        torch_device
    )


@pytest.fixture
def x(torch_device):
    return torch.tensor([1.0, 10, 100], device=torch_device)


def write_into(layer, source):
    for key, tensor in layer.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    return layer


@pytest.mark.parametrize("then", ["call", "transform", "copy", "move"])
def test_another_pattern_in_the_state_dict_must_be_loaded(make, x, then):
    layer = write_into(make(FIRST), make(SECOND))
    uses = {
        "call": lambda: layer(x),
        "transform": lambda: torch.func.jacrev(layer)(x),
        "copy": lambda: copy.deepcopy(layer),
        "move": layer.cpu,
    }
    with pytest.raises(ValueError, match="pass it to load_state_dict"):
        uses[then]()
    layer.load_state_dict(layer.state_dict(keep_vars=then == "call"))
    assert layer(x).tolist() == SECOND_RESULT


def test_other_values_may_be_written_into_the_state_dict(make, x):
    assert write_into(make(FIRST), make([[2.0, 0, 4], [0, 6, 0]]))(x).tolist() == [402, 60]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(make, x, tmp_path):
    from torch.distributed import checkpoint

    layer = make(FIRST)
    checkpoint.save(make(SECOND).state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(state := layer.state_dict(), checkpoint_id=tmp_path)
    layer.load_state_dict(state)
    assert layer(x).tolist() == SECOND_RESULT


def test_functional_call(make, x):
    layer = make(FIRST)
    assert torch.func.functional_call(layer, make(SECOND).state_dict(), x).tolist() == SECOND_RESULT
    assert layer(x).tolist() == FIRST_RESULT


@pytest.mark.parametrize("loaded", [SECOND, [[1.0] * 3] * 2])
def test_what_shared_the_old_pattern_keeps_its_values(make, x, loaded):
    layer, sharing, later = make(FIRST), make(SECOND), make(SECOND)
    earlier = layer.state_dict()
    sharing.load_state_dict(earlier, assign=True)
    layer.load_state_dict(make(loaded).state_dict())
    later.load_state_dict(earlier)
    assert sharing(x).tolist() == later(x).tolist() == FIRST_RESULT


@pytest.mark.parametrize(("loaded", "gradient"), [(SECOND, [10, 1, 100]), ([[0, 0, 1.0], [0] * 3], [100])])
def test_training_after_a_load_in_inference_mode(make, x, loaded, gradient):
    layer, source = make(FIRST), make(loaded)
    with torch.inference_mode():
        layer.load_state_dict(source.state_dict())
    layer(x).sum().backward()
    assert layer.weight_values.grad.tolist() == gradient


def test_parametrized_and_pruned_values(make, x):
    from torch.nn.utils import parametrizations, prune

    first, second = (parametrizations.weight_norm(make(w), "weight_values") for w in (FIRST, SECOND))
    first.load_state_dict(second.state_dict())
    assert first(x).tolist() == pytest.approx(SECOND_RESULT)
    first, second = (prune.l1_unstructured(make(w), "weight_values", 1) for w in (FIRST, SECOND))
    first.load_state_dict(second.state_dict())
    assert first(x).tolist() == [0, 706]
    with pytest.raises(RuntimeError, match="only be loaded together"):
        first.load_state_dict(make(FIRST).state_dict(), strict=False)


def test_the_epilogues_tensors_belong_to_the_layer(make, x):
    kernel = tolva.elementwise("y = x * gain + shift + one;", "x gain shift one", "y")
    layer = make(FIRST, epilogue=kernel.bind(nn.Parameter(torch.ones(2)), torch.zeros(2), 1.0)).double()
    assert list(dict(layer.named_parameters())) == ["weight_values", "epilogue_gain"]
    changes = {"epilogue_gain": torch.tensor([2, 3]), "epilogue_shift": torch.tensor([4, 5])}
    layer.load_state_dict(layer.state_dict() | changes)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for model in (layer, compiled, pickle.loads(pickle.dumps(layer))):
        assert model(x.double()).tolist() == [407, 96]
    layer(x.double()).sum().backward()
    assert layer.epilogue_gain.grad.tolist() == FIRST_RESULT
    with pytest.raises(TypeError, match="epilogue must be"):
        layer.epilogue = nn.ReLU()
    layer.epilogue = None
    assert "epilogue_gain" not in layer.state_dict()
    assert layer(x.double()).tolist() == FIRST_RESULT


def test_a_flag_for_a_bias():
    with pytest.raises(TypeError, match="a tensor or None but is False"):
        tolva.torch.SparseLinear(torch.eye(2), bias=False)
