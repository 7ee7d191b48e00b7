"""Keeps torch.compile's bytecode tracer out of tolva's own Python code."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tolva._arrays.opaque import FUNCTIONS

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Modules:
    """sys.modules as attributes. The tracer walks any dict it meets, and fails if an import changes it."""


MODULES: Any = _Modules()
MODULES.__dict__ = sys.modules


def imported(name: str) -> Any:
    """A module if the program has imported it, or else None."""
    return getattr(MODULES, name, None)


def is_compiling() -> bool:
    """Whether the caller is being read by torch.compile's bytecode tracer, rather than run."""
    torch = getattr(MODULES, "torch", None)  # Without a call of imported(), as every operation asks.
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_symbolic(value: Any) -> bool:
    """Whether torch.compile has seen this number change. Reading its value would pin the graph to that."""
    torch = imported("torch")
    return torch is not None and isinstance(value, (torch.SymFloat, torch.SymInt))


def traceable(function: _Function) -> _Function:
    """Makes a function one node to the bytecode tracer, which cannot follow calls into the core.

    The compiler's later stages run the function on fake tensors and record the operators that it calls. So it
    may use any Python, and any autograd.Function. It must take and return only tensors, constants and tuples
    or lists of them, and be given every tensor that it uses.
    """
    key = f"{function.__module__}.{function.__qualname__}"
    FUNCTIONS[key] = function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            from tolva._arrays.compiled import call_in_graph

            return call_in_graph(key, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, wrapper)


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that no graph can hold. The bytecode tracer breaks its graph there, and stays out."""
    # Even where the tracer has given up on the caller, it would try each function that this one calls.
    if is_compiling() or imported("torch._dynamo") is not None:
        from tolva._arrays.compiled import call_outside_graph

        return call_outside_graph(function, *args)
    return function(*args)


def outside_graphs(function: _Function) -> _Function:
    """A decorator that makes each call `untraced`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or imported("torch._dynamo") is not None:
            return untraced(functools.partial(function, **kwargs), *args)
        return function(*args, **kwargs)

    return cast(_Function, wrapper)
