"""Lends SciPy's LAPACK to the core, which asks only when it meets a large matrix."""

import ctypes
import functools

from scipy.linalg import cython_lapack

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def address(routine: str) -> int:
    """The routine's address, or 0 if it is missing or takes other integers than the core passes."""
    if routine.startswith("openblas"):
        function = getattr(ctypes.CDLL(cython_lapack.__file__), routine, None)
        return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
    capsule = cython_lapack.__pyx_capi__[routine]
    signature = _name(capsule)
    return _pointer(capsule, signature) if signature.endswith(b", int *)") else 0
