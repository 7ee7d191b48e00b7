"""Spiking neurons, with the equations and defaults of SpikingJelly's nodes. Each is one fused scan.

Inputs have time first. A module holds no state: pass one in and ask for one back to go on with a sequence.
Every model parameter may be a number, or a tensor or Parameter that broadcasts against one step.
"""

import copy
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from tolva._arrays import traceable
from tolva._kernel.scan import Scan, call_scan
from tolva.torch._surrogates import ATan, LeakyKReLU, PiecewiseQuadratic, Sigmoid, Surrogate, check_expression
from tolva.torch._versioned import VersionedModule

__all__ = [
    "EIF",
    "IF",
    "LIF",
    "PLIF",
    "QIF",
    "ATan",
    "Izhikevich",
    "LeakyKReLU",
    "PiecewiseQuadratic",
    "Sigmoid",
]

# Pickles name the classes by where they are public.
ATan.__module__ = LeakyKReLU.__module__ = PiecewiseQuadratic.__module__ = Sigmoid.__module__ = __name__

Value: TypeAlias = float | Tensor
State = dict[str, Tensor]

_SIGMOID = Sigmoid()


@functools.lru_cache(maxsize=256)
def _key(
    source: str, own_surrogate: str, params: tuple[str, ...], state: tuple[str, ...], v_seq: bool
) -> str:
    if own_surrogate:
        check_expression(own_surrogate)
    return Scan(source, ["x"], params, state, ["s", "v"] if v_seq else ["s"])._key


@traceable
def _run(definition: Sequence[Any], arguments: Sequence[Any], final: bool) -> Any:
    source, own_surrogate, params, state, v_seq = definition
    return call_scan(_key(source, own_surrogate, tuple(params), tuple(state), v_seq), arguments, None, final)


def _is_zero(value: Value | None) -> bool:
    return value is None or (not isinstance(value, Tensor) and value == 0)


class _Neuron(VersionedModule):
    #: The attributes that _charge() reads.
    _model: ClassVar[tuple[str, ...]] = ()

    v_threshold: Value
    v_reset: Value | None

    def __init__(
        self, surrogate_function: Surrogate | str, detach_reset: bool, **values: Value | None
    ) -> None:
        super().__init__()
        if isinstance(surrogate_function, str):
            check_expression(surrogate_function)
        elif not isinstance(surrogate_function, Surrogate):
            raise TypeError(
                f"{type(self).__name__}: surrogate_function must be an expression in z, or a Sigmoid, ATan, "
                f"PiecewiseQuadratic or LeakyKReLU of tolva.torch.neurons, but is {surrogate_function!r}"
            )
        elif any(isinstance(value, nn.Parameter) for value in vars(surrogate_function).values()):
            raise TypeError(
                f"{type(self).__name__}: a surrogate cannot hold a Parameter: the spikes do not depend on it"
            )
        # A copy, since the default is shared.
        self.surrogate_function = copy.copy(surrogate_function)
        self.detach_reset = detach_reset
        for name, value in values.items():
            self._set(name, value)

    def _set(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) or (value is None and name == "v_reset"):
            setattr(self, name, value)
        elif isinstance(value, Tensor):
            self.register_buffer(name, value)
        elif not isinstance(value, numbers.Real):
            raise TypeError(f"{type(self).__name__}: {name} must be a number or a tensor, but is {value!r}")
        else:
            setattr(self, name, _checked(type(self).__name__, name, float(value)))

    def _charge(self) -> str:
        """Statements that declare h, the potential before the spike."""
        raise NotImplementedError

    def _reset(self, spike: str) -> str:
        if self.v_reset is None:
            return f"v = h - {spike} * v_threshold;"
        return (
            f"v = (1 - {spike}) * h;"
            if _is_zero(self.v_reset)
            else f"v = (1 - {spike}) * h + {spike} * v_reset;"
        )

    def _initial_state(self) -> dict[str, Value]:
        return {"v": 0.0 if self.v_reset is None else self.v_reset}

    def forward(
        self,
        x: Tensor,
        state: Mapping[str, Tensor] | None = None,
        return_state: bool = False,
        return_v_seq: bool = False,
    ) -> Any:
        """The spikes for `x` of shape [T, ...]; then, if asked for, the final state and v at each step."""
        initial = self._initial_state()
        if state is not None:
            if not isinstance(state, Mapping) or any(name not in initial for name in state):
                found = list(state) if isinstance(state, Mapping) else type(state).__name__
                raise ValueError(
                    f"{type(self).__name__}: a state is a dict with the keys {list(initial)}, "
                    f"but this is {found}"
                )
            initial.update(state)
        params = {name: getattr(self, name) for name in ("v_threshold", *self._model)}
        if self.v_reset is not None:
            params["v_reset"] = self.v_reset
        surrogate = self.surrogate_function
        if isinstance(surrogate, str):
            expression = own = surrogate
        else:
            expression, own = surrogate.expression, ""
            params.update({name: getattr(surrogate, name) for name in surrogate.params})
        source = (
            f"{self._charge()}\nfloat z = h - v_threshold;\ns = surrogate(z >= 0, {expression}\n);\n"
            + self._reset("detach(s)" if self.detach_reset else "s")
        )
        definition = source, own, tuple(params), tuple(initial), return_v_seq
        results = _run(definition, [x, *params.values(), *initial.values()], return_state)
        if not return_state:
            return results
        outputs = 2 if return_v_seq else 1
        return results[0], dict(zip(initial, results[outputs:], strict=True)), *results[1:outputs]

    def step(self, x: Tensor, state: Mapping[str, Tensor] | None = None) -> tuple[Tensor, State]:
        """One step, for `x` without a time axis. Gives the spikes and the new state."""
        spikes, new_state = self(x.unsqueeze(0), state, return_state=True)
        return spikes.squeeze(0), new_state

    def extra_repr(self) -> str:
        names = (*self._model, "v_threshold", "v_reset", "surrogate_function", "detach_reset")
        values = {name: getattr(self, name) for name in names}
        return ", ".join(
            f"{name}=<tensor {list(value.shape)}>" if isinstance(value, Tensor) else f"{name}={value!r}"
            for name, value in values.items()
        )


def _checked(model: str, name: str, value: float) -> float:
    least = {"tau": 1, "init_tau": 1, "tau_w": 0, "a0": 0, "delta_T": 0}.get(name)
    if least is not None and not value > least:
        raise ValueError(f"{model}: {name} must be above {least}, but is {value}")
    return value


class IF(_Neuron):
    """Integrate and fire: h = v + x."""

    def __init__(
        self,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        super().__init__(surrogate_function, detach_reset, v_threshold=v_threshold, v_reset=v_reset)

    def _charge(self) -> str:
        return "float h = v + x;"


class _Leaky(_Neuron):
    #: What scales a difference by 1 / tau.
    _over_tau: ClassVar[str]

    decay_input: bool

    def _charge(self) -> str:
        excess = "v" if _is_zero(self.v_reset) else "(v - v_reset)"
        if self.decay_input:
            return f"float h = v + (x - {excess}) {self._over_tau};"
        if _is_zero(self.v_reset):
            return f"float h = v * (1 - 1 {self._over_tau}) + x;"
        return f"float h = v - {excess} {self._over_tau} + x;"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, decay_input={self.decay_input}"


class LIF(_Leaky):
    """Leaky integrate and fire: h = v + (x - (v - v_reset)) / tau. x is divided only with `decay_input`."""

    _model = ("tau",)
    _over_tau = "/ tau"

    def __init__(
        self,
        tau: Value = 2.0,
        decay_input: bool = True,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        super().__init__(surrogate_function, detach_reset, tau=tau, v_threshold=v_threshold, v_reset=v_reset)
        self.decay_input = decay_input


class PLIF(_Leaky):
    """A LIF neuron that learns 1 / tau = sigmoid(w)."""

    _model = ("w",)
    _over_tau = "* sigmoid(w)"

    def __init__(
        self,
        init_tau: float = 2.0,
        decay_input: bool = True,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        if not isinstance(init_tau, numbers.Real):
            raise TypeError(
                f"PLIF: init_tau must be a number, but is {init_tau!r}; for one tau per neuron, replace `w`"
            )
        w = nn.Parameter(torch.tensor(-math.log(_checked("PLIF", "init_tau", init_tau) - 1)))
        super().__init__(surrogate_function, detach_reset, w=w, v_threshold=v_threshold, v_reset=v_reset)
        self.decay_input = decay_input


class QIF(_Neuron):
    """Quadratic integrate and fire: h = v + (x + a0 (v - v_rest) (v - v_c)) / tau."""

    _model = ("tau", "v_c", "a0", "v_rest")

    def __init__(
        self,
        tau: Value = 2.0,
        v_c: Value = 0.8,
        a0: Value = 1.0,
        v_threshold: Value = 1.0,
        v_rest: Value = 0.0,
        v_reset: Value | None = -0.1,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        model = {"tau": tau, "v_c": v_c, "a0": a0, "v_rest": v_rest}
        super().__init__(surrogate_function, detach_reset, v_threshold=v_threshold, v_reset=v_reset, **model)

    def _charge(self) -> str:
        return "float h = v + (x + a0 * (v - v_rest) * (v - v_c)) / tau;"


class EIF(_Neuron):
    """Exponential neuron: h = v + (x + v_rest - v + delta_T exp((v - theta_rh) / delta_T)) / tau."""

    _model = ("tau", "delta_T", "theta_rh", "v_rest")

    def __init__(
        self,
        tau: Value = 2.0,
        delta_T: Value = 1.0,
        theta_rh: Value = 0.8,
        v_threshold: Value = 1.0,
        v_rest: Value = 0.0,
        v_reset: Value | None = -0.1,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        model = {"tau": tau, "delta_T": delta_T, "theta_rh": theta_rh, "v_rest": v_rest}
        super().__init__(surrogate_function, detach_reset, v_threshold=v_threshold, v_reset=v_reset, **model)

    def _charge(self) -> str:
        return "float h = v + (x + v_rest - v + delta_T * exp((v - theta_rh) / delta_T)) / tau;"


class Izhikevich(_Neuron):
    """A quadratic neuron with a second state, the adaptation current w, which each spike raises by b."""

    _model = ("tau", "v_c", "a0", "v_rest", "tau_w", "a", "b")

    w_rest: Value

    def __init__(
        self,
        tau: Value = 2.0,
        v_c: Value = 0.8,
        a0: Value = 1.0,
        v_threshold: Value = 1.0,
        v_reset: Value | None = 0.0,
        v_rest: Value = -0.1,
        w_rest: Value = 0.0,
        tau_w: Value = 2.0,
        a: Value = 0.0,
        b: Value = 0.0,
        surrogate_function: Surrogate | str = _SIGMOID,
        detach_reset: bool = False,
    ) -> None:
        model = {
            "tau": tau,
            "v_c": v_c,
            "a0": a0,
            "v_rest": v_rest,
            "w_rest": w_rest,
            "tau_w": tau_w,
            "a": a,
            "b": b,
        }
        super().__init__(surrogate_function, detach_reset, v_threshold=v_threshold, v_reset=v_reset, **model)

    def _charge(self) -> str:
        charge = "float h = v + (x + a0 * (v - v_rest) * (v - v_c) - w) / tau;"
        return f"{charge}\nw += 1 / tau_w * (a * (h - v_rest) - w);"

    def _reset(self, spike: str) -> str:
        # As in SpikingJelly, detach_reset leaves this model the gradient through s * v_reset.
        reset = super()._reset(spike) if self.v_reset is None else f"v = (1 - {spike}) * h + s * v_reset;"
        return f"{reset}\nw += b * s;"

    def _initial_state(self) -> dict[str, Value]:
        return {**super()._initial_state(), "w": self.w_rest}
