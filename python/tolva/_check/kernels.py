"""Element-wise kernels and scans, with their gradients."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import erf, expit

import tolva
from tolva._check.trial import Case, Trial, compare, in_types
from tolva._core import Op

_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp(x)": np.exp,
    "exp2(x)": np.exp2,
    "sinh(x)": np.sinh,
    "cosh(x)": np.cosh,
    "expm1(x)": np.expm1,
    "log(abs(x))": lambda x: np.log(abs(x)),
    "log2(abs(x))": lambda x: np.log2(abs(x)),
    "log1p(abs(x))": lambda x: np.log1p(abs(x)),
    "sqrt(x)": np.sqrt,
    "rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "pow(abs(x), 1.5)": lambda x: abs(x) ** 1.5,
    "sin(x)": np.sin,
    "cos(x)": np.cos,
    "tan(x)": np.tan,
    "atan(x)": np.arctan,
    "atan2(x, -2)": lambda x: np.arctan2(x, -2),
    "tanh(x)": np.tanh,
    "erf(x)": erf,
    "sigmoid(x)": expit,
    "softplus(x)": lambda x: np.logaddexp(x, 0),
    "round(x)": np.round,
    "max(x, 0.5)": lambda x: np.maximum(x, 0.5),
}


def _functions(trial: Trial) -> None:
    names = [f"y{number}" for number in range(len(_FUNCTIONS))]
    source = "".join(f"{name} = {text};" for name, text in zip(names, _FUNCTIONS, strict=True))
    x = np.append(trial.draw(4093), [0, 2.5, np.inf, -np.inf, np.nan])
    results = tolva.elementwise(source, inputs=["x"], outputs=names)(trial.array(x))
    for (text, function), result in zip(_FUNCTIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x)
        trial.expect(text, result, expected, abs(expected))


def _subnormals(trial: Trial) -> None:
    x = trial.rounded(np.arange(1, 101) * float(np.finfo(trial.dtype).smallest_subnormal))
    result = tolva.elementwise("y = x + x;", inputs=["x"], outputs=["y"])(trial.array(x))
    compare("the result", trial.values(result), x + x, 0)


def _broadcast(trial: Trial) -> None:
    x, w, seed = trial.draw(67, 301), trial.draw(67), trial.draw(301, 67)
    op = Op("elementwise", source="y = x * w + x;", inputs=["x", "w"], outputs=["y"])
    grad_x, grad_w = trial.gradients(op, [trial.array(x).T, trial.array(w)], [trial.array(seed)])
    trial.expect("the gradient of x", grad_x, seed * (w + 1), abs(seed) * (abs(w) + 1))
    trial.expect("the gradient of w", grad_w, (seed * x.T).sum(0), abs(seed * x.T).sum(0))


def _scan(trial: Trial) -> None:
    steps, width = 70, 300
    x, seeds, first = trial.draw(steps, width), trial.draw(steps, width), trial.draw(width)
    decay = trial.rounded(np.array(0.7))
    states = np.empty((steps + 1, width))
    states[0] = first
    for step in range(steps):
        states[step + 1] = np.tanh(decay * states[step] + x[step])
    grad_x, grad_state = np.empty_like(x), np.zeros(width)
    for step in reversed(range(steps)):
        grad_x[step] = (grad_state + seeds[step]) * (1 - states[step + 1] ** 2)
        grad_state = decay * grad_x[step]

    source = "v = tanh(a * v + x);"
    operands = [trial.array(values) for values in (x, decay, first)]
    kernel = tolva.scan(source, inputs=["x"], params=["a"], state=["v"], outputs=["v"])
    trial.expect("the output", kernel(operands[0], a=operands[1], v=operands[2])[0], states[1:], 1)
    op = Op("scan", source=source, inputs=["x"], params=["a"], state=["v"], outputs=["v"], final_state=False)
    gradients = trial.gradients(op, operands, [trial.array(seeds)])
    terms = grad_x * states[:-1]
    trial.expect("the gradient of x", gradients[0], grad_x, abs(grad_x).max())
    trial.expect("the gradient of a", gradients[1], np.asarray(terms.sum()), abs(terms).sum())
    trial.expect("the gradient of the state", gradients[2], grad_state, abs(grad_x).max())


def _reductions(trial: Trial) -> None:
    source = "y = x / sum(x * x); z = amax(x);"
    for length in (3, 48, 1000, 20001):
        x = trial.draw(37, length)
        y, z = tolva.elementwise(source, inputs=["x"], outputs=["y", "z"])(trial.array(x))
        expected = x / (x * x).sum(-1, keepdims=True)
        trial.expect(f"the quotient by a sum of {length}", y, expected, abs(expected))
        compare(f"the largest of {length}", trial.values(z), x.max(-1, keepdims=True), 0)


def _reducing_scan(trial: Trial) -> None:
    x, c, seed = trial.draw(21, 70, 16), trial.draw(21, 1, 16), trial.draw(21, 70, 1)
    source = "v += x; y = sum(v * c);"
    op = Op("scan", source=source, inputs=["x", "c"], state=["v"], outputs=["y"], final_state=False)
    operands = [trial.array(values) for values in (x, c, np.zeros(16))]
    grad_x, grad_c, _ = trial.gradients(op, operands, [trial.array(seed)])
    later = (seed * c)[::-1]
    trial.expect("the gradient of x", grad_x, later.cumsum(0)[::-1], abs(later).cumsum(0)[::-1])
    size = (abs(seed) * abs(x).cumsum(0)).sum(1, keepdims=True)
    trial.expect("the gradient of c", grad_c, (seed * x.cumsum(0)).sum(1, keepdims=True), size)


def cases() -> Iterator[Case]:
    yield from in_types("functions", ["float16", "bfloat16", "float32", "float64"], _functions)
    yield from in_types("subnormal numbers", ["float16", "float32"], _subnormals)
    yield Case("gradients of a broadcast", "float32", _broadcast)
    yield from in_types("a scan and its gradients", ["float32", "float64"], _scan)
    yield Case("reductions", "float32", _reductions)
    yield Case("gradients of a scan with a sum", "float32", _reducing_scan)
