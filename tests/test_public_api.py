"""Programs are written against these names and signatures. The record may gain lines, and never lose one."""

import importlib
import inspect
from pathlib import Path

import pytest

RECORD = Path(__file__).parent / "data" / "public_api.txt"
MODULES = [
    "tolva",
    "tolva.blocks",
    "tolva.compat.auto_cuda",
    "tolva.compat.batch_ops",
    "tolva.compat.topi.cuda",
    "tolva.compat.topi.nn",
    "tolva.compat.topi.sparse",
    "tolva.linalg",
    "tolva.sparse",
    "tolva.tensorflow",
    "tolva.torch",
    "tolva.torch.neurons",
]
SPECIAL_METHODS = {"__call__", "__matmul__", "__rmatmul__"}
# These come from functions, and their constructors are private.
MADE_BY_FUNCTIONS = {"Matrix", "Plan", "Tensor"}


def signature(function):
    """Without annotations, whose spelling depends on the Python release."""
    full = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in full.parameters.values()]
    return str(full.replace(parameters=parameters, return_annotation=full.empty))


def is_ours(function):
    return inspect.isfunction(function) and function.__module__.startswith("tolva")


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("tolva")]
    names = {name for base in own for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in SPECIAL_METHODS)


def describe(path, value):
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    yield path + (signature(value) if is_function else "")
    if inspect.isclass(value):
        for name in members(value):
            yield from describe(f"{path}.{name}", getattr(value, name))
        if issubclass(value, tuple):
            yield f"{path} fields {', '.join(value._fields)}"
        elif value.__name__ not in MADE_BY_FUNCTIONS and is_ours(value.__init__):
            yield f"{path}.__init__{signature(value.__init__)}"


def public_lines(name):
    module = importlib.import_module(name)
    return [line for item in module.__all__ for line in describe(f"{name}:{item}", getattr(module, item))]


@pytest.mark.parametrize("name", MODULES)
def test_the_module_matches_the_record(name):
    if name.startswith(("tolva.torch", "tolva.tensorflow", "tolva.compat.batch_ops")):
        pytest.importorskip("tensorflow" if "tensorflow" in name else "torch")
    recorded = [line for line in RECORD.read_text().splitlines() if line.startswith(f"{name}:")]
    assert sorted(public_lines(name)) == sorted(recorded)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for name in MODULES for line in sorted(public_lines(name))))
