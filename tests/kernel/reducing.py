"""Kernels with reductions, each beside the same in torch."""

import torch

import tolva
from kernel.programs import Program, assert_close, autograd, scan_gradients
from tolva._kernel.definition import op_of

RMS_NORM = tolva.elementwise("y = x * rsqrt(mean(x * x) + 1e-6) * w;", "x w", "y")
SOFTMAX = tolva.elementwise("float e = exp(x - amax(x)); y = e / sum(e);", "x", "y")
SELECTIVE = tolva.scan("h = exp(dt * A) * h + dt * x * B; y = sum(h * C);", "x dt B C", "A", "h", "y", axis=1)


def rms_norm(x, w):
    return (x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt() * w,)


def selective(x, dt, b, c, a, h):
    outputs = []
    for t in range(x.shape[1]):
        h = (dt[:, t] * a).exp() * h + dt[:, t] * x[:, t] * b[:, t]
        outputs.append((h * c[:, t]).sum(-1, keepdim=True))
    return torch.stack(outputs, 1), h


def selective_shapes(batch, steps, channels, states):
    """Of x, dt, B, C and A."""
    return [*[(batch, steps, channels, 1)] * 2, *[(batch, steps, 1, states)] * 2, (channels, states)]


def selective_arguments(rng, *sizes):
    x, dt, b, c, a = (rng.standard_normal(shape) for shape in selective_shapes(*sizes))
    return [x, abs(dt) / 4, b, c, -abs(a)]


class ReducingProgram(Program):
    """A third of its operations are reductions over rows of `length`."""

    def __init__(self, rng, sources, targets, length, smooth=False):
        def over_row(reduction):
            return lambda a: reduction(a + torch.zeros(length, dtype=a.dtype), -1, keepdim=True)

        forms = {
            # A larger gain would make the scans chaotic.
            f"(sum({{0}}) / {length + 1})": lambda a: over_row(torch.sum)(a) / (length + 1),
            "mean({0})": over_row(torch.mean),
            "amax({0})": over_row(torch.amax),
            "amin({0})": over_row(torch.amin),
        }
        super().__init__(rng, sources, targets, smooth, list(forms.items()) * 3)


def check_passes(kernel, reference, backend, rng, arguments, tolerance, lengths=None):
    """Both passes against autograd in float64. The reference's results are broadcast to the kernel's."""
    dtype = arguments[0].dtype
    shapes = [spec.shape for spec in op_of(kernel._key, dtype.name).results(arguments)]
    seeds = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    expected = autograd(
        lambda *values: [y.expand(shape) for y, shape in zip(reference(*values), shapes, strict=True)],
        arguments,
        seeds,
    )
    computed = scan_gradients(kernel, backend, arguments, seeds, lengths=lengths)
    for results, wanted in zip(computed, expected, strict=True):
        assert [result.shape for result in results] == [array.shape for array in wanted]
        assert_close(results, wanted, tolerance)
    return computed
