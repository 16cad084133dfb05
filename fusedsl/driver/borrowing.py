"""Lets equal copies of a function share traces. A Dask worker unpickles a copy for each task."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import sys
from collections import OrderedDict
from typing import Any

from fusedsl.driver.pipeline import Driver
from fusedsl.driver.trees import Tree
from fusedsl.tracing.replay.tree import Stop, resumed

MAX_LENDERS = 64
MAX_FINGERPRINTED_BYTES = 4 << 20  # past this, tracing again is quicker than comparing
MAX_BORROWED_CALLS = 16  # a copy that lives on does better with traces of its own

_lenders: OrderedDict[tuple[bytes, int], BorrowingDriver] = OrderedDict()


class BorrowingDriver(Driver):
    """Its first calls go to an earlier copy, if that pickles to the same bytes at this very moment and
    has a trace for them that changes nothing but its arguments, and returns nothing that it captured.
    """

    _borrowed_calls = 0

    def miss(self, tree: Tree, stop: Stop, args: Any, kwargs: Any) -> Any:
        is_new = self._borrowed_calls < MAX_BORROWED_CALLS and not self.caches.body_runs
        fingerprint = self._fingerprint() if is_new else None
        if fingerprint:
            self._borrowed_calls += 1
            for (theirs, _), lender in list(_lenders.items()):
                if theirs == fingerprint and (lent := lender.tree_for(args, kwargs)).is_self_contained:
                    outcome = (
                        lent.root.follow(stop.registers) if lender._fingerprint() == fingerprint else stop
                    )
                    if type(outcome := resumed(outcome)) is not Stop:
                        return outcome
                    if outcome.error:
                        raise outcome.error
        result = super().miss(tree, stop, args, kwargs)
        if fingerprint and tree.root.children:
            _lenders[fingerprint, id(self)] = self
            while len(_lenders) > MAX_LENDERS:
                _lenders.popitem(last=False)
        return result

    def _fingerprint(self) -> bytes | None:
        """Of its options and code, and of the values of all that it would take along to another process."""
        pickler: Any = sys.modules.get("cloudpickle", pickle)
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
            pickled = pickler.dumps((self.function, self.options))
            return hashlib.sha256(pickled).digest() if len(pickled) <= MAX_FINGERPRINTED_BYTES else None
        return None
