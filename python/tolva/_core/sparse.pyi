from typing import Any

from tolva._core import Context, View
from tolva._core.kernel import Epilogue

class Structure:
    def __init__(
        self, data: Any, indices: Any, indptr: Any, shape: tuple[int, int], inspect: bool, context: Context, /
    ) -> None: ...
    @property
    def indices(self) -> View: ...
    @property
    def indptr(self) -> View: ...
    @property
    def inspection_bytes(self) -> int: ...
    def multiply(
        self,
        operation: str,
        data: Any,
        transposed: bool,
        x: Any,
        axis: int,
        out: Any,
        dtype: str | None,
        context: Context,
        bias: Any = None,
        epilogue: Epilogue | None = None,
    ) -> None: ...
    def describe(self, data: Any, transposed: bool, x: Any, out: Any, context: Context, /) -> str: ...
    def add(self, data: Any, transposed: bool, dense: Any, out: Any, context: Context) -> None: ...
    def sample(self, transposed: bool, x: Any, y: Any, data: Any, context: Context, /) -> None: ...
    def transpose(
        self, data: Any, transposed: bool, out_data: Any, indices: Any, indptr: Any, context: Context, /
    ) -> None: ...

def prefer_gpu_kernel(name: str, /) -> None: ...
