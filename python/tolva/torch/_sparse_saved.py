"""Recognises the values in a layer's state_dict, which are ordinary tensors over the layer's own memory."""

import weakref
from typing import Any

import torch
from torch import Tensor

from tolva._arrays import is_compiling

#: By the tensor's id. It holds no reference to the Parameter, since torch could then not swap that.
_saved: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Any], str]] = {}


def note_saved(tensor: Tensor, layer: Any, name: str) -> None:
    key, forget = id(tensor), _saved.pop
    _saved[key] = weakref.ref(tensor, lambda _: forget(key, None)), weakref.ref(layer), name


def parameter_or_itself(tensor: Any) -> Any:
    """The Parameter that a state_dict's tensor was taken from, as long as the two share their memory."""
    if is_compiling() or (found := _saved.get(id(tensor))) is None or (layer := found[1]()) is None:
        return tensor
    parameter = layer._parameters.get(found[2])
    is_alias = parameter is not None and torch._C._is_alias_of(parameter, tensor)
    return parameter if is_alias and parameter.shape == tensor.shape else tensor
