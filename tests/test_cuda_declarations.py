"""tolva declares what it calls in the CUDA libraries itself. These tests hold that against the toolkit."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
from cuda import pathfinder

SOURCES = "".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "src").rglob("*.[ch]pp")))
ENTRIES = re.findall(r"^ +TOLVA_ENTRY\(\s*(\w+),([^;]*)\);", SOURCES, re.MULTILINE)
CONSTANTS = re.findall(r"\bconstexpr \w+ ((?:CU|NVRTC)[A-Z]*_\w+) = (-?\w+);", SOURCES)

PRELUDE = """
#include <cublas_v2.h>
#include <cuda.h>
#include <cusolverDn.h>
#include <nvrtc.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

// Handles are pointers, or device addresses of the same size, and void* stands for any pointer.
template <class Ours, class Theirs>
constexpr bool alike() {
  using Target = std::remove_cv_t<std::remove_pointer_t<Ours>>;
  if constexpr (!std::is_pointer_v<Ours>) {
    return sizeof(Ours) == sizeof(Theirs) && !std::is_pointer_v<Theirs> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  } else if constexpr (std::is_void_v<Target>) {
    return std::is_pointer_v<Theirs> || std::is_same_v<Theirs, CUdeviceptr>;
  } else {
    return std::is_pointer_v<Theirs> && alike<Target, std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
  }
}

template <class R, class... Ours, class S, class... Theirs>
constexpr bool matches(R (*)(Ours...), S (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) == sizeof...(Theirs)) return alike<R, S>() && (alike<Ours, Theirs>() && ...);
  return false;
}

#define CHECK(name, ...) static_assert(matches(std::add_pointer_t<__VA_ARGS__>{}, name), #name);
"""


def complaints(lines):
    folders = [
        pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "nvcc", "cccl", "cusolver")
    ]
    if None in folders:
        pytest.skip("the CUDA toolkit's headers are not installed")
    command = ["c++", "-std=c++20", "-w", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
    text = subprocess.check_output([*command, "-E", "-P"], input=PRELUDE + "\n".join(lines), text=True)
    # cuBLAS overloads a few entry points, for the sake of old callers.
    text = text.replace(
        "static inline cublasStatus_t cublasGemm", "static inline cublasStatus_t old_cublasGemm"
    )
    return subprocess.run([*command, "-fsyntax-only"], input=text, capture_output=True, text=True).stderr


def test_declarations_match_the_headers():
    assert len(ENTRIES) > 50
    assert len(CONSTANTS) > 30
    lines = [f"CHECK({name}, {signature})" for name, signature in ENTRIES]
    lines += [f'static_assert({name} == {value}, "{name}");' for name, value in CONSTANTS]
    lines.append(
        "static_assert(sizeof(CUmemPoolProps) == 88 && offsetof(CUmemPoolProps, location.id) == 12);"
    )
    assert complaints(lines) == ""


def test_wrong_declarations_are_caught():
    wrong = {"cuInit": "int(long)", "cuDeviceGet": "int(int*)", "cuDeviceTotalMem_v2": "int(int*, int)"}
    text = complaints(f"CHECK({name}, {signature})" for name, signature in wrong.items())
    assert all(re.search(f"(failed|requirement).*{name}", text) for name in wrong), text


@pytest.mark.parametrize("library", ["nvrtc", "cublas", "cusolver"])
def test_libraries_export_the_entry_points(library):
    try:
        loaded = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(library).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        pytest.skip(f"{library} is not installed")
    assert [name for name, _ in ENTRIES if name.startswith(library) and not hasattr(loaded, name)] == []
