"""Arrays of any library, as the core needs them.

Types are names ("float32"), and so are devices ("cpu", "cuda:0"). An operation goes:

    call = gather("scale", [x], out)
    y = call.result(call.operands[0].shape, call.dtype)
    _core.family.scale(call.view(call.operands[0]), call.view(y), call.context())
    return call.finish(y)
"""

from tolva._arrays.call import Call, gather
from tolva._arrays.dtypes import ITEM_SIZES, dtype_name, numpy_dtype
from tolva._arrays.library import Array, Library, library_of, register, to_keep
from tolva._arrays.tracing import imported, is_compiling, is_symbolic, traceable

__all__ = [
    "ITEM_SIZES",
    "Array",
    "Call",
    "Library",
    "dtype_name",
    "gather",
    "imported",
    "is_compiling",
    "is_symbolic",
    "library_of",
    "numpy_dtype",
    "register",
    "to_keep",
    "traceable",
]
