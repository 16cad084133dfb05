"""Locks that a forked child can still take."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so the child inherits neither the lock held nor what it guards half changed.

    A fork takes the newest of these locks first, and any other code that holds two must do the same.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
