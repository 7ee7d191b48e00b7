"""The classes of SpikingJelly's auto_cuda.base."""

import numpy as np
import pytest

from backends import get_backend, parameters
from tolva._core import cuda
from tolva.compat.auto_cuda import CKernel, CKernel1D, CKernel2D, CodeBlock, CodeTyper, startswiths


@pytest.fixture(params=parameters("stand-in", "torch-cuda", "cupy"))
def gpu(request):
    return get_backend(request.param)


def scale_kernel(ctype):
    kernel = CKernel1D(f"scale_{ctype}")
    for declared, name in [(f"{ctype} *", "y"), (f"const {ctype} *", "x"), (f"const {ctype} &", "a")]:
        kernel.add_param(declared, name)
    kernel.core = "y[index] = a * x[index];"
    return kernel


def sum_kernel(ctype, reverse=False):
    kernel = CKernel2D(f"sum_{ctype}", reverse)
    for declared, name in [(f"const {ctype} *", "x"), (f"{ctype} *", "y"), (f"{ctype} *", "total")]:
        kernel.add_param(declared, name)
    kernel.pre_core = f"{ctype} v = total[index];  // a comment"
    kernel.core = "v = v + x[t]; y[t] = v;"
    kernel.post_core = "total[index] = v;"
    return kernel


def test_text():
    typer = CodeTyper(2)
    typer.append("a = 1; b =\n  2;")
    with CodeBlock(typer):
        typer.append("for (;;) break; // why; so\nc = 3")
    assert typer.codes == "\n  a = 1;\n  b = 2;\n  {\n   for (;;) break;\n   // why; so\n   c = 3;\n  }\n"
    assert startswiths("const float", ("int", "const"))
    assert not startswiths("float", ("int",))


def test_declarations():
    kernel = sum_kernel("float")
    assert "cuda_fp16.h" in kernel.declaration
    assert (
        "(const int & N, const int & numel, float * total, const float * x, float * y)" in kernel.full_codes
    )
    assert kernel.check_attributes(reverse=False, kernel_name="sum_float")
    assert not kernel.check_attributes(reverse=True)
    for name in ("x", "numel", "t", "index", "a;b"):
        with pytest.raises(ValueError, match=name):
            kernel.add_param("float *", name)


def test_the_cpu_is_refused():
    with pytest.raises(ValueError, match="GPU only, but 'x' is on cpu"):
        scale_kernel("float").simple_call(x=np.ones(2, "float32"), y=np.ones(2, "float32"), a=1)


@pytest.mark.parametrize(("ctype", "dtype"), [("float", "float32"), ("half2", "float16")])
@pytest.mark.parametrize("index", [slice(0, 1030), slice(0, 7), slice(1, 9), slice(1, 15, 2)])
def test_1d_writes_into_the_callers_arrays(gpu, ctype, dtype, index):
    x, memory = np.arange(1030, dtype=dtype), gpu.array(np.zeros(1030, dtype))
    scale_kernel(ctype).simple_call(x=gpu.array(x)[index], y=memory[index], a=2)
    expected = np.zeros_like(x)
    expected[index] = 2 * x[index]
    np.testing.assert_array_equal(gpu.numpy(memory), expected)


@pytest.mark.parametrize(("ctype", "dtype"), [("float", "float32"), ("half2", "float16")])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("columns", [6, 5])
def test_2d(gpu, rng, ctype, dtype, reverse, columns):
    x, order = rng.integers(9, size=(4, columns)).astype(dtype), slice(None, None, -1 if reverse else 1)
    arrays = {
        "x": gpu.array(x),
        "y": gpu.array(np.zeros_like(x, order="F")),
        "total": gpu.array(np.ones(columns, dtype)),
    }
    sum_kernel(ctype, reverse).simple_call(**arrays)
    np.testing.assert_array_equal(gpu.numpy(arrays["y"]), 1 + x[order].cumsum(0)[order])
    np.testing.assert_array_equal(gpu.numpy(arrays["total"]), 1 + x.sum(0))


def test_a_subclass_with_its_own_steps(gpu):
    class CountDown(CKernel):
        core = "a[threadIdx.x] = n - threadIdx.x;"

        def check_half2(self, py_dict):
            seen.append(sorted(py_dict))

    kernel, seen, counts = CountDown("count_down"), [], []
    kernel.add_param("int *", "a")
    kernel.add_param("const int &", "n")
    for n in (3, gpu.array(np.array(5, "int64"))):
        py_dict = {"n": n, "a": gpu.array(np.zeros(3, "int32"))}
        kernel((1,), (3,), py_dict)
        counts.append(cuda.compile_count())
    assert (gpu.numpy(py_dict["a"]).tolist(), seen, counts[0]) == ([5, 4, 3], [["a", "n"]] * 2, counts[1])


def test_refusals(gpu):
    kernel, x, y = scale_kernel("float"), gpu.array(np.ones(4, "float32")), gpu.array(np.zeros(4, "float32"))
    huge = gpu.strided(x, 0, (2**31,), (0,))
    good = {"x": x, "y": y, "a": 1.0, "numel": 4}
    for change, error, message in [
        (
            {"x": gpu.array(np.ones(4))},
            TypeError,
            "'x' is declared 'const float \\*', but its array holds float64",
        ),
        ({"x": 1.0}, TypeError, "takes an array"),
        ({"x": [1.0]}, TypeError, "torch or CuPy array"),
        ({"y": np.zeros(4, "float32")}, ValueError, "'y' is on cpu"),
        ({"y": gpu.strided(y, 0, (4,), (0,))}, ValueError, "overlap"),
        ({"a": x}, ValueError, "size 1"),
        ({"b": 1}, ValueError, r"\['b'\] have none"),
        ({"numel": 2**31}, ValueError, "cannot hold 2147483648"),
        ({"x": huge}, ValueError, "offsets are of type int"),
    ]:
        with pytest.raises(error, match=message):
            kernel((1,), (4,), good | change)
    with pytest.raises(ValueError, match="one size"):
        kernel.simple_call(x=x[:3], y=y, a=1)
    with pytest.raises(ValueError, match="rank 2 at most"):
        sum_kernel("float").simple_call(x=x.reshape(1, 2, 2), y=y, total=y)
    wide = gpu.strided(x, 0, (3, 2**29 + 1), (0, 0))
    with pytest.raises(ValueError, match="offsets are of type int"):
        sum_kernel("float").simple_call(x=wide, y=wide, total=y)
    assert not gpu.numpy(y).any()


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_a_slow_producer_on_a_side_stream(explicit):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    kernel, x, y = scale_kernel("float"), torch.zeros(8, device="cuda"), torch.zeros(8, 2, device="cuda")
    py_dict = {"x": x, "y": y[:, 0], "a": cupy.asarray(2, "float32"), "numel": 8}
    kernel((1,), (8,), py_dict)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 3
        kernel((1,), (8,), py_dict, stream=cupy.cuda.Stream(non_blocking=True) if explicit else None)
        assert y.tolist() == [[6, 0]] * 8


def test_a_character_literal_does_not_end_a_statement():
    typer = CodeTyper(0)
    typer.append("a = ';'; b = '('; c = 1;")
    assert typer.codes == "\na = ';';\nb = '(';\nc = 1;\n"


def test_one_prefix_is_not_read_as_its_letters():
    assert startswiths("half2", "half")
    assert not startswiths("float", "half")
