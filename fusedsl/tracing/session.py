"""One run of a function's body: the graph recorded so far, and the flush that runs it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import native
from fusedsl.graph.node import Node
from fusedsl.graph.program import InputArray, Program
from fusedsl.graph.views import Order, order_of
from fusedsl.runtime.arrays import may_overlap, needs_staging, snapshot
from fusedsl.runtime.deferred import Deferrer
from fusedsl.runtime.kinds import ResultKinds, kind_of
from fusedsl.tracing.sites import Site
from fusedsl.tracing.storage import Storage

active: ContextVar[Session | None] = ContextVar("fusedsl session", default=None)


class NotFusable(Exception):
    """A rule does not cover this use of its function, so the graph breaks and NumPy runs it."""


class Break(NamedTuple):
    name: str  # of the op, or empty where Python needed a value
    index: int  # type: ignore[assignment]
    location: str
    cause: str
    device: str
    only_reads: bool = False  # whether all memory stays as it is


class Executor(Protocol):
    """Takes the programs that a session records."""

    keeps_effects: bool  # False in a dry run
    deferrer: Deferrer | None  # in a call on lazy arrays
    keeps_calls: bool  # whether options may send fusable operations to NumPy
    fastmath: bool
    warned_about: set[str]
    literals: dict[tuple[Site, int], Any]  # the number last seen at each place, or None if it varies

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        """The program's results. Nothing is recorded after the `last` one."""

    def allow_break(self, event: Break) -> None:
        """Raises if the graph must not break."""

    def note_break(self, event: Break) -> None: ...

    def workable(self, array: Any) -> Any:
        """`array`, or a copy if the caller's arrays must not change."""


class Session(Builder):
    def __init__(
        self,
        executor: Executor,
        dispatch: Callable[..., Any],
        unwrap: Callable[[Any], Any],
        inputs: list[Any],
        default_device: str,
        tape_for: Callable[[Session], Any],
    ) -> None:
        super().__init__(unwrap)
        self.executor, self.default_device = executor, default_device
        self._dispatch = dispatch
        self.is_open = True
        self.lock = threading.RLock()  # threads that the body starts take turns at recording
        self.stretch = 0  # counts the flushes, after each of which inputs are numbered anew
        self.has_flushed = False
        self.op_count = 0
        self.write_count = 0
        self._unsettled: dict[Storage, None] = {}  # written since `settle_writes`
        self.site: Site | None = None  # of the user's call that is being recorded
        self.literal_count = 0
        self.failure: BaseException | None = None  # the last error that shapes or types decided
        self.storages: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # proxies, by id
        self.written: dict[Storage, None] = {}
        self.kinds: ResultKinds = {}
        self.changed: dict[Storage, Any] = {}  # another library's arrays, which it must be told were written
        self.behind_copies: list[Any] = []  # the memory of lazy arrays, whose values were copied
        self.tape = tape_for(self)  # false while no gradient is being taken
        self._next_stretch(inputs)

    def _next_stretch(self, inputs: list[Any]) -> None:
        self.facts.forget_inputs()
        self.stretch += 1
        self.begin(inputs)
        self.first_op = self.op_count
        self._sealed_writes: list[Storage] = []
        self._read: list[Storage] = []  # kept alive, for a later write may overlap one

    def close(self) -> None:
        """Proxies and stand-ins that outlive the call must not keep its arrays alive."""
        self.is_open, self.failure = False, None
        self.changed, self.behind_copies = {}, []
        for storage in list(self.storages):
            storage.real = storage.original = None
        self._next_stretch([])

    def dispatch(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.lock:
            self.require_usable()
            return self._dispatch(self, function, args, kwargs)

    def require_usable(self) -> None:
        if not self.is_open:
            raise FusionError(
                "this array was made inside a fused function and kept after the call ended, so it "
                "has no data; return it from the function instead"
            )
        if (current := active.get()) is not self and current is not None and current.is_open:
            raise FusionError(
                "this array belongs to another fused function, which is still being traced; "
                "pass it to this one as an argument"
            )

    # Inputs and nodes

    def track(self, storage: Storage) -> Storage:
        self.storages[storage] = None
        return storage

    def mirror(self, array: Any, **fields: Any) -> Storage:
        """A storage for an array that exists already."""
        order = order_of(array.shape, array.strides)
        dtype = native(array.dtype)
        storage = Storage(dtype, order, real=array, is_swapped=dtype is not array.dtype, **fields)
        if (kind := kind_of(storage.original)) and kind.is_lazy(storage.original):
            self.behind_copies.append(kind.memory(storage.original))
        return self.track(storage)

    def described(self, storage: Storage) -> InputArray:
        """A mirrored array as one of the program's inputs."""
        if storage.slot is None:
            storage.slot = self.new_input(storage.real).attr
        if storage.slot not in self.arrays:
            self.describe(storage.slot, storage.name)
            self._read += [] if storage.exposed else [storage]
        return self.arrays[storage.slot]

    def contents(self, storage: Storage) -> Node:
        node = storage.node or self._loaded(storage)
        return self.tape.as_operand(node) if self.site and self.tape else node

    def _loaded(self, storage: Storage) -> Node:
        array, slot = self.described(storage), storage.slot
        device = None if storage.movable else array.device
        if storage.exposed:  # it may change before the flush
            slot = self.new_input(snapshot(storage.real)).attr
            self.describe(slot, storage.name)
            node = self.graph.add("input", (), array.shape, array.dtype, (slot, 0), device)
        else:
            version = slot, len(self.pieces)
            node = storage.node = self.graph.add("input", (), array.shape, array.dtype, version, device)
        self.tape.note_input(storage, node)
        return node

    # Writes

    def write(self, storage: Storage, contents: Node) -> None:
        if self.tape:
            contents = self.tape.as_written(storage, contents)
        if storage.real is not None:
            if contents.device not in (None, storage.real.device) and (
                contents.shape or contents.device != "cpu"
            ):
                where = f"{self.provenance(contents)} on {contents.device}"
                raise self.mismatch([f"{storage.name!r} on {storage.real.device}", where])
            self.described(storage)
            self.written[storage] = self._unsettled[storage] = None
            self.write_count += 1
        storage.node, storage.known = contents, None

    def note_change(self, storage: Storage) -> None:
        """Before a mirrored array is written."""
        kind = kind_of(storage.original)
        memory = kind.memory(storage.original) if kind and self.behind_copies else storage.real
        if any(may_overlap(memory, each) for each in self.behind_copies):
            raise ValueError(
                f"{storage.name!r} cannot be written: a tensor with its conjugate or negative bit set views "
                "that memory. Pass the tensor's resolve_conj().resolve_neg()"
            )
        if kind:
            kind.require_changeable(storage.original)
            self.changed[storage] = storage.original

    def aliases(self, storage: Storage) -> list[Storage]:
        mirrors = (other for other in list(self.storages) if other is not storage and other.real is not None)
        return [other for other in mirrors if may_overlap(storage.real, other.real)]

    def settle_writes(self) -> None:
        """After each operation: make its writes visible to whatever else sees the same memory."""
        unsettled, self._unsettled = self._unsettled, {}
        for storage in filter(self.written.__contains__, unsettled):
            aliases = self.aliases(storage)
            if any(each.exposed or (aliases and needs_staging(each.real)) for each in (storage, *aliases)):
                return self.flush()
            if aliases:
                return self.flush() if self.tape else self._seal_live()
        return None

    def catch_up(self, array: Any) -> None:
        """Before a real array enters the trace: carry out the recorded writes that it would see."""
        targets = [*self.written, *self._sealed_writes]
        if any(may_overlap(storage.real, array) for storage in targets):
            self.flush()

    def expose(self, storage: Storage) -> None:
        """Code that we cannot see is about to get at this array."""
        self.catch_up(storage.real)
        if storage.slot is not None:  # what was recorded reads the values as they are now
            self.inputs[storage.slot] = snapshot(storage.real)
        storage.exposed, storage.node, storage.slot, storage.known = True, None, None, None

    # Running what was recorded

    def seal(self, wanted: Iterable[tuple[Node, Order]]) -> list[Node]:
        """End a piece, with the writes so far."""
        wanted = list(wanted)  # before the writes, which it may read, are cleared
        writes = []
        for storage in self.written:
            assert storage.slot is not None and storage.node is not None
            aliases = self.aliases(storage)
            slots = tuple(alias.slot for alias in aliases if alias.slot is not None)
            self.arrays[storage.slot] = self.arrays[storage.slot]._replace(overlaps=slots)
            writes.append((storage.slot, storage.node))
            for each in (storage, *aliases):
                each.node = None
        self._sealed_writes += self.written
        self.written = {}
        return self.end_piece(wanted, writes)

    def _seal_live(self) -> None:
        pending = [s for s in list(self.storages) if s.real is None and s.node not in self._claimed]
        nodes = self.seal((self.contents(storage), storage.order) for storage in pending)
        for storage, node in zip(pending, nodes, strict=True):
            storage.node = node

    def program(self) -> Program:
        first_op = self.first_op if self.executor.keeps_effects and not self.executor.keeps_calls else 0
        return self.finish(self.default_device, first_op)

    def run(self, *, last: bool = False) -> Sequence[Any]:
        has_work = any(piece.results or piece.writes or piece.checks for piece in self.pieces)
        return self.executor.run(self.program(), self.inputs, last=last) if has_work else ()

    def flush(self, event: Break | None = None) -> None:
        """Run all that was recorded. From here on, each live proxy mirrors a real array."""
        if event:
            self.executor.allow_break(event)
        recording, self.graph.recording = self.graph.recording, None
        if self.tape:
            self.tape.before_flush(event)
        pending = [storage for storage in list(self.storages) if storage.real is None]
        nodes = self.seal((self.contents(storage), storage.order) for storage in pending)
        if not self.has_flushed:
            for storage in list(self.storages):
                if storage.real is not None and not storage.exposed:
                    storage.real = self.executor.workable(storage.real)
                    if storage.slot is not None:
                        self.inputs[storage.slot] = storage.real
        self.has_flushed = True
        for proxy in list(self.views.values()):
            proxy._steps = tuple(step.evaluated(self.facts.peek) for step in proxy._steps)
        try:
            arrays = self.run()
        finally:
            if event:
                self.executor.note_break(event)
        for storage, node, array in zip(pending, nodes, arrays, strict=True):
            storage.real, storage.movable = array, node.device is None and type(array) is np.ndarray
        for storage in list(self.storages):
            storage.node = storage.slot = None
        self._next_stretch([])
        self.graph.recording = recording
