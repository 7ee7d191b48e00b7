"""Process-wide settings."""

import operator

from tolva import _core

__version__ = _core.version()


def set_num_threads(n: int) -> None:
    """Sets the number of CPU threads. With 0, the default, OpenMP's own setting holds."""
    _core.set_num_threads(operator.index(n))


def get_num_threads() -> int:
    """The number of CPU threads that a call from this thread would use."""
    return _core.get_num_threads()
