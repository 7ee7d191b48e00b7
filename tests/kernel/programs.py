"""Random programs, each as source text and as a torch function, and the backward pass without a framework."""

import numpy as np
import torch

import tolva
from tolva._arrays import gather
from tolva._kernel.definition import op_of, with_lengths

LIF = tolva.scan(
    """
    float h = v + (x - v) / tau;
    s = surrogate(h >= threshold, sigmoid(4 * (h - threshold)));
    v = h * (1 - s);
    """,
    inputs=["x"],
    params=["tau", "threshold"],
    state=["v"],
    outputs=["s"],
)
SWISH = tolva.elementwise("y = x * sigmoid(beta * x);", inputs=["x", "beta"], outputs=["y"])


def surrogate(value, smooth):
    return value.detach().to(smooth.dtype) + (smooth - smooth.detach())


def torch_lif(x, tau, threshold, v=0.0):
    spikes = []
    for row in x:
        h = v + (row - v) / tau
        spikes.append(surrogate(h >= threshold, torch.sigmoid(4 * (h - threshold))))
        v = h * (1 - spikes[-1])
    return torch.stack(spikes), v


# Each keeps its operands within the functions' domains, since torch's where() lets NaN through.
SMOOTH = {
    "({0} + {1})": lambda a, b: a + b,
    "({0} - {1})": lambda a, b: a - b,
    "({0} * {1})": lambda a, b: a * b,
    "({0} / (2 + cos({1})))": lambda a, b: a / (2 + b.cos()),
    "(- {0})": lambda a: -a,
    "sqrt(1 + {0} * {1} * {1} * {0})": lambda a, b: (1 + a * b * b * a).sqrt(),
    "rsqrt(1.5 + sinf({0}))": lambda a: (1.5 + a.sin()).rsqrt(),
    "expf(tanh({0}))": lambda a: a.tanh().exp(),
    "expm1(atan({0}))": lambda a: a.atan().expm1(),
    "log(2 + erf({0}))": lambda a: (2 + a.erf()).log(),
    "log1p(sigmoid({0}))": lambda a: a.sigmoid().log1p(),
    "pow(2 + sin({0}), cos({1}))": lambda a, b: (2 + a.sin()) ** b.cos(),
    "pow(sin({0}), 3)": lambda a: a.sin() ** 3,
    "tan(sin({0}))": lambda a: a.sin().tan(),
    "(sinh(cos({0})) / coshf(tanh({1})))": lambda a, b: a.cos().sinh() / b.tanh().cosh(),
    "log2(1 + exp2((float) sin({0})))": lambda a: (1 + a.sin().exp2()).log2(),
    "atan2({0}, M_PI + cos({1}))": lambda a, b: a.atan2(np.pi + b.cos()),
    "softplus({0})": lambda a: torch.nn.functional.softplus(a),
    "({0} * detach({1}))": lambda a, b: a * b.detach(),
    "surrogate({0}, {1})": surrogate,
}
PIECEWISE = {
    "fabsf({0})": torch.abs,
    "(relu({0}) + sign({1} - 0.1))": lambda a, b: a.relu() + (b - 0.1).sign(),
    "(isnan({0}) ? -INFINITY : {1})": lambda a, b: torch.where(a.isnan(), -np.inf, b),
    "min({0}, {1})": torch.minimum,
    "fmaxf({0}, {1})": torch.maximum,
    "clamp({0}, {1}, {2})": torch.clamp,
    "({0} * floor({1}) + ceil({2}) - round({0}))": lambda a, b, c: a * b.floor() + c.ceil() - a.round(),
    "({0} > 0.1 ? {1} : {2})": lambda a, b, c: torch.where(a > 0.1, b, c),
    "({0} <= 0.2 && !({1} < 0.3) || {2} >= 0.9)": lambda a, b, c: ((a <= 0.2) & ~(b < 0.3) | (c >= 0.9)).to(
        a
    ),
}


class Program:
    """Reads `sources`, and sets each of `targets` in a random mix of declarations, updates and branches."""

    def __init__(self, rng, sources, targets, smooth=False, further_forms=()):
        self.rng, self.smooth = rng, smooth
        self.forms = [*(SMOOTH if smooth else SMOOTH | PIECEWISE).items(), *further_forms]
        self.names, self.writable = list(sources), []
        statements = [self._set("float ", f"t{index}") for index in range(2)]
        statements += [self._statement(2) for _ in range(3)]
        statements += [self._set("", name, bounded=True) for name in targets]
        self.source, self._run = self._block(statements)

    def __call__(self, **values):
        """A source such as "sin(step())" is given under that text."""
        self._run(values)
        return values

    def _expression(self, depth):
        if depth == 0:
            name = self.names[self.rng.integers(len(self.names))]
            factor = round(self.rng.uniform(0.5, 1.5), 3)
            return f"({factor} * {name})", lambda values: factor * values[name]
        text, function = self.forms[self.rng.integers(len(self.forms))]
        count = sum(f"{{{index}}}" in text for index in range(3))
        texts, parts = zip(*(self._expression(self.rng.integers(depth)) for _ in range(count)), strict=True)
        return text.format(*texts), lambda values: function(
            *torch.broadcast_tensors(*(p(values) for p in parts))
        )

    def _set(self, prefix, name, bounded=False):
        text, value = self._expression(2)
        last = self.writable[-1] if bounded else None
        self.names.append(name)
        if bounded:
            return f"{name} = tanh({text} + {last}) / 2;", lambda v: v.update(
                {name: (value(v) + v[last]).tanh() / 2}
            )
        self.writable.append(name)
        return f"{prefix}{name} = {text};", lambda values: values.update({name: value(values)})

    def _statement(self, depth):
        if self.smooth or depth == 0 or self.rng.random() < 0.5:
            name, (text, value) = self.rng.choice(self.writable), self._expression(2)
            symbol, combine = [("+=", torch.add), ("-=", torch.sub), ("*=", torch.mul)][self.rng.integers(3)]
            return f"{name} {symbol} {text};", lambda values: values.update(
                {name: combine(values[name], value(values))}
            )
        text, condition = self._expression(1)
        sides = [
            self._block([self._statement(depth - 1) for _ in range(count)])
            for count in (2, self.rng.integers(2))
        ]

        def run(values):
            taken, otherwise, holds = dict(values), dict(values), condition(values) > 0.05
            sides[0][1](taken)
            sides[1][1](otherwise)
            changed = [name for name in self.writable if taken[name] is not otherwise[name]]
            values.update({name: torch.where(holds, taken[name], otherwise[name]) for name in changed})

        return f"if ({text} > 0.05) {{ {sides[0][0]} }} else {{ {sides[1][0]} }}", run

    @staticmethod
    def _block(statements):
        return "\n".join(text for text, _ in statements), lambda values: [
            run(values) for _, run in statements
        ]


def apply(op, operands):
    return gather(op.name, operands, keep_numbers=True).apply(op)


def on_backend(backend, values):
    return [value if value is None or isinstance(value, float) else backend.array(value) for value in values]


def both_passes(kernel, dtype, operands, seeds, wanted, lengths=None):
    """The results, and the gradients that are `wanted`. There is a seed or None for each result."""
    key = kernel._key
    if lengths is not None:
        key, place = with_lengths(key), len(kernel.inputs + kernel.params)
        operands, wanted = (
            [*operands[:place], lengths, *operands[place:]],
            [*wanted[:place], False, *wanted[place:]],
        )
    views = gather("kernel", operands, keep_numbers=True).views()
    forward = op_of(key, dtype).for_derivatives(views, wanted)
    results = apply(forward, operands)
    given = [*seeds, *[None] * (len(results) - len(seeds))]
    derivative = forward.vjp(views, wanted, [seed is not None for seed in given])
    values = [*operands, *results, *given]
    return results[: len(seeds)], apply(derivative.op, [values[place] for place in derivative.sources])


def scan_gradients(kernel, backend, arguments, seeds, dtype=None, lengths=None):
    """The results of a scan, and the gradient of each array among `arguments`. A seed may be None."""
    wanted = [not isinstance(value, float) for value in arguments]
    operands, given = on_backend(backend, arguments), on_backend(backend, seeds)
    passes = both_passes(
        kernel, dtype or arguments[0].dtype.name, operands, given, wanted, *on_backend(backend, [lengths])
    )
    return [[backend.numpy(array) for array in arrays] for arrays in passes]


def elementwise_gradients(kernel, backend, arguments, seeds):
    """The gradient of each array among the NumPy `arguments`, computed on any back end."""
    return scan_gradients(kernel, backend, arguments, seeds, seeds[0].dtype.name)[1]


def autograd(function, arguments, seeds):
    """The results of a torch function in float64, and the gradient of each array among `arguments`."""
    tensors = [torch.tensor(np.array(value, np.float64), requires_grad=True) for value in arguments]
    results = function(*tensors)
    pairs = zip(results, seeds, strict=True)
    total = sum((y * torch.tensor(np.array(seed, np.float64))).sum() for y, seed in pairs if seed is not None)
    leaves = [
        tensor for tensor, value in zip(tensors, arguments, strict=True) if not isinstance(value, float)
    ]
    gradients = torch.autograd.grad(total + 0 * sum(leaf.sum() for leaf in leaves), leaves)
    return [[tensor.detach().numpy() for tensor in group] for group in (results, gradients)]


def assert_close(results, expected, tolerance):
    """To within `tolerance` of each expected array's largest element, or of 1."""
    for result, wanted in zip(results, expected, strict=True):
        wanted = np.broadcast_to(wanted, result.shape)
        scale = max(1, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0, atol=tolerance * scale)
