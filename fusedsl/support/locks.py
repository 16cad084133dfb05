"""Reentrant locks that neither Ctrl-C nor a fork leaves held."""

from __future__ import annotations

import _thread
import os
import sys

if sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):
        """Python 3.14 takes a signal after a compiled `__enter__` returns, before the block is guarded."""

        def __enter__(self) -> bool:
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise


def fork_safe_lock() -> RLock:
    """A fork waits for it, so the child inherits neither the lock held nor what it guards half changed.

    A fork takes the newest of these locks first, and any other code that holds two must do the same.
    """
    lock = RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
