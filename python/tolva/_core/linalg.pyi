from typing import Any

# Every function takes its inputs, its outputs, its options and a context: see tolva._linalg.operations.
def __getattr__(name: str) -> Any: ...
