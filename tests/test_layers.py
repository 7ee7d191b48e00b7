"""Each folder of src/ includes only from the layers before it, and so it is with the imports of Python."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
LAYERS = ["core", "cpu", "gpu", "op", "kernel", "sparse", "einsum", "linalg", "blocks", "xla", "c_api"]


def test_every_folder_is_a_layer():
    assert {path.name for path in SOURCE.iterdir()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_run_one_way(layer):
    allowed = {"tolva", *LAYERS[: LAYERS.index(layer) + 1]}
    includes = [
        (str(path.relative_to(SOURCE)), folder)
        for path in (SOURCE / layer).rglob("*.*")
        for folder in re.findall(r'^#include "([^/"]+)/', path.read_text("utf-8"), re.MULTILINE)
    ]
    assert includes
    assert [(path, folder) for path, folder in includes if folder not in allowed] == []


def files_with(pattern):
    return {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.*")
        if not path.is_relative_to(SOURCE / "gpu" / "cuda") and re.search(pattern, path.read_text("utf-8"))
    }


def test_a_gpu_vendor_stays_in_its_folder():
    users = {"gpu/backend.cpp", "gpu/device/prelude.cuh", "linalg/gpu/cusolver.cpp"}
    assert files_with(r'#include "gpu/cuda/') == users
    assert files_with(r"(\.|->)arch\b|__CUDA_ARCH__") == set()


PACKAGE = SOURCE.parent / "python" / "tolva"
#: Modules of one layer may import each other, as long as no circle closes. `tolva` itself is the front page.
PYTHON_LAYERS = [
    {"_core"},
    {"_arrays", "_cuda", "_settings"},
    {"_kernel", "_epilogue", "_config"},
    {"sparse"},
    {"blocks"},
    {"_einsum", "_linalg", "linalg"},
    {""},
    {"jax", "tensorflow", "torch"},
    {"compat"},
    {"_bench", "_check"},
    {"_cli", "__main__"},
]
FRAMEWORKS = {"cupy", "jax", "tensorflow", "torch"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports_of(node):
    """Those inside functions too, but not those that only the type checker sees."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            whole = f"{node.module}.{alias.name}"
            yield whole if whole in MODULES or whole == "tolva._core" else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child)


IMPORTS = {name: set(imports_of(tree)) - {name} for name, tree in MODULES.items()}


def layer_of(module):
    part = [*module.split("."), ""][1]
    return next(number for number, parts in enumerate(PYTHON_LAYERS) if part in parts)


def test_python_imports_run_one_way():
    ours = {
        name: {other for other in others if other.split(".")[0] == "tolva"}
        for name, others in IMPORTS.items()
    }
    assert [(name, other) for name in ours for other in ours[name] if layer_of(other) > layer_of(name)] == []
    assert len(list(graphlib.TopologicalSorter(ours).static_order())) > len(PYTHON_LAYERS)


def test_front_doors_know_no_framework():
    doors = [name for name in IMPORTS if layer_of("tolva._kernel") <= layer_of(name) <= layer_of("tolva")]
    assert doors
    assert [
        (name, other) for name in doors for other in IMPORTS[name] if other.split(".")[0] in FRAMEWORKS
    ] == []
