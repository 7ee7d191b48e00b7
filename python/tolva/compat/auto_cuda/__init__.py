"""The classes of SpikingJelly's `auto_cuda.base`, on tolva's runtime.

They pass CUDA text through as it is, so they launch on a GPU only, on torch or CuPy arrays.
"""

from tolva.compat.auto_cuda._kernel import CKernel
from tolva.compat.auto_cuda._loops import CKernel1D, CKernel2D
from tolva.compat.auto_cuda._text import CodeBlock, CodeTyper, startswiths

__all__ = ["CKernel", "CKernel1D", "CKernel2D", "CodeBlock", "CodeTyper", "startswiths"]
