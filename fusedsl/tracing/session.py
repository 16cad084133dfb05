"""One run of a function's body: the graph recorded so far, and the flush that runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import native
from fusedsl.graph.node import Node, Operation
from fusedsl.graph.program import InputArray, Program
from fusedsl.graph.symbolic import Expr, given
from fusedsl.graph.views import Order, order_of
from fusedsl.runtime.arrays import ARRAY_TYPES, may_overlap, needs_staging
from fusedsl.runtime.deferred import Deferrer
from fusedsl.runtime.kinds import ResultKinds, kind_of, on_streams_of
from fusedsl.support.locks import RLock
from fusedsl.tracing.effort import Effort
from fusedsl.tracing.footprint import Footprint
from fusedsl.tracing.replay.recorder import Recorder
from fusedsl.tracing.replay.slots import Slots
from fusedsl.tracing.replay.steps import Launch, Plans
from fusedsl.tracing.sites import Site
from fusedsl.tracing.storage import Storage

active: ContextVar[Session | None] = ContextVar("fusedsl session", default=None)


def untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call with no session active, so that hooks do just what their instructions would."""
    token = active.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        active.reset(token)


class NotFusable(Exception):
    """A rule does not cover this use of its function, so the graph breaks and NumPy runs it."""


class Unwind(BaseException):
    """Ends a run of the body, none of whose handlers may act. Each hook raises it again."""

    def __init__(self, error: BaseException | None = None, reason: str = "", successor: Any = None) -> None:
        self.error = error  # of an op from before those handlers; without one, the function is to run plain
        self.reason, self.successor = reason, successor


class Break(NamedTuple):
    name: str  # of the op, or empty where Python needed a value
    index: int  # type: ignore[assignment]
    location: str
    cause: str
    device: str
    only_reads: bool = False  # whether all memory stays as it is


class Surroundings(NamedTuple):
    """What the turn of a loop takes over from the body that has the loop."""

    devices: frozenset[str]
    kinds: tuple[tuple[str, Any], ...]
    is_handled: bool


class Executor(Protocol):
    """Takes the programs that a session records."""

    keeps_effects: bool  # False in a dry run
    deferrer: Deferrer | None  # in a call on lazy arrays
    keeps_calls: bool  # whether options may send fusable operations to NumPy
    fastmath: bool
    may_run_plain: bool  # whether the undecorated function could take over
    warned_about: set[str]
    effort: Effort
    long_loops: dict[Any, int]  # those that this call has found too long to unroll, with their turns

    def successor(self, array: Any) -> Executor | None:
        """Sees each array that is not in memory. The body starts again with the result, if there is one."""

    def loop_runner(self, loop: Any, names: dict[str, Any], surroundings: Surroundings) -> Any: ...

    def run(self, program: Program, inputs: list[Any], *, last: bool = False) -> Sequence[Any]:
        """The program's results. Nothing is recorded after the `last` one."""

    def plans(
        self, program: Program, inputs: list[Any], guards: dict[Expr, Any], kinds: ResultKinds
    ) -> Plans:
        """For later calls of the program, whose sizes must pass these guards."""

    def allow_break(self, event: Break) -> None:
        """Raises if the graph must not break."""

    def note_break(self, event: Break) -> None: ...

    def note_host_draw(self, location: str) -> None:
        """One of NumPy's generators serves a call on device arrays."""

    def note_branch(self, location: str, taken: bool) -> None: ...

    def stop_short(self, reason: str) -> None:
        """Ends a dry run, which cannot go on from here."""

    def overwrite(self, target: Any, values: np.ndarray[Any, Any]) -> None:
        """`target[...] = values`, from the host to an array on any device."""

    def workable(self, array: Any) -> Any:
        """`array`, or a copy if the caller's arrays must not change."""


class Session(Builder):
    outside: Any  # the way to all that is not traced: `capture.outside.Outside`

    def __init__(
        self,
        executor: Executor,
        recorder: Recorder,
        dispatch: Callable[..., Any],
        unwrap: Callable[[Any], Any],
        tape_for: Callable[[Session], Any],
    ) -> None:
        super().__init__(unwrap)
        self.executor, self.recorder, self._dispatch = executor, recorder, dispatch
        self.devices: set[str] = set()  # of the arguments
        self.is_open = True
        self.is_turn = False  # whether it records the turn of a loop
        self.is_resolving = False  # a selection, whose views have no arrays yet, so tracing cannot end
        self.unwinding: Unwind | None = None
        self.lock = RLock()
        self.flush_count = self.op_count = self.write_count = self.assignment_count = self.join_count = 0
        self.library_count = 0
        self.call_count = self._made_in_call = 0  # of the user's array calls, and of storages in the latest
        self.site: Site | None = None  # of the user's call that is being recorded
        self.before_write: Callable[[], None] | None = None  # which that call may have
        self.literal_count = 0
        self.storages: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # proxies, by id
        self.selections: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.written: dict[Storage, None] = {}
        self.kinds: ResultKinds = {}
        self.changed: dict[Storage, Any] = {}  # another library's arrays, which it must be told were written
        self.behind_copies: list[Any] = []  # the memory of lazy arrays, whose values were copied
        self.tape = tape_for(self)  # false while no gradient is being taken
        self._next_program()

    @property
    def default_device(self) -> str:
        """Where to make what depends on no argument: the arguments' device, if they agree on one."""
        return next(iter(self.devices)) if len(self.devices) == 1 else "cpu"

    @property
    def has_pending_effects(self) -> bool:
        return bool(self.written or self._sealed_writes or self.may_fail)

    def unwind(self, reason: str = "", successor: Executor | None = None) -> NoReturn:
        """Ends this run, which has had no effect: the body starts again, plain or with that executor."""
        self.unwinding = Unwind(None, reason, successor)
        raise self.unwinding

    def surroundings(self, is_handled: bool) -> Surroundings:
        return Surroundings(frozenset(self.devices), tuple(self.kinds.items()), is_handled)

    def _next_program(self) -> None:
        self.facts.forget_inputs()
        self.begin([])
        self.slots = Slots(self.recorder, self.facts)
        self.first_op = self.op_count
        self.may_fail = False  # whether an op that was recorded raises for some data
        self.kept: list[Storage] = []  # results that must be computed, for the errors that this may raise
        self._footprint = Footprint()
        self._sealed_writes: list[Storage] = []
        self._read: dict[Storage, None] = {}  # kept alive, for a later write may overlap one

    def close(self) -> None:
        """From here on, a proxy that is left forwards to its real array."""
        for proxy in list(self.views.values()) if self.is_open else ():
            proxy._steps = tuple(step.evaluated(self.facts.peek) for step in proxy._steps)
        self.is_open, self.changed, self.behind_copies, self.written = False, {}, [], {}
        self.tape.levels.clear()
        self._next_program()

    def dispatch(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.lock:
            return self._dispatch(self, function, args, kwargs)

    def begin_call(self) -> None:
        self.call_count, self._made_in_call = self.call_count + 1, 0

    def observed(self, function: Callable[[], Any], what: str) -> Any:
        """A setting of the process, which later calls must find the same."""
        setting = self.recorder.read(function)
        self.recorder.guard(setting, "==", value := self.recorder.value(setting), f"{what} changed")
        return value

    # Inputs and nodes

    def new_input(self, value: Any) -> Expr:
        return given(self.slots.add(value))

    def imported(self, operand: Any) -> Any:
        """A number of the recorder's, as one of the program's."""
        return self.slots.imported(operand, self._describe_if_array)

    def _describe_if_array(self, slot: int) -> None:
        if type(self.inputs[slot]) in ARRAY_TYPES and slot not in self.arrays:
            self.describe(slot, self.slots.name(slot))

    def track(self, storage: Storage) -> Storage:
        self.storages[storage] = None
        self._made_in_call += 1
        storage.tag = self.call_count, self._made_in_call
        return storage

    def mirror(self, source: Any, **fields: Any) -> Storage:
        """A storage for an array that exists already, which this operand gives."""
        array = self.recorder.value(source)
        order, dtype = order_of(array.shape, array.strides), native(array.dtype)
        storage = Storage(
            dtype, order, real=array, source=source, is_swapped=dtype is not array.dtype, **fields
        )
        if (kind := kind_of(storage.original)) and kind.is_lazy(storage.original):
            self.behind_copies.append(kind.memory(storage.original))
        return self.track(storage)

    def described(self, storage: Storage) -> InputArray:
        """A mirrored array as one of the program's inputs."""
        if storage.slot is None:
            storage.slot = self.slots.add(storage.source)
        if storage.slot not in self.arrays:
            self.describe(storage.slot, storage.name)
        return self.arrays[storage.slot]

    def contents(self, storage: Storage) -> Node:
        node = storage.node or self._loaded(storage)
        return self.tape.as_operand(node) if self.site and self.tape else node

    def _loaded(self, storage: Storage) -> Node:
        array, version = self.described(storage), (storage.slot, len(self.pieces))
        device = None if storage.movable else array.device
        node = storage.node = self.graph.add("input", (), array.shape, array.dtype, version, device)
        self._read[storage] = None
        self.tape.note_input(storage, node)
        return node

    # Writes

    def write(self, storage: Storage, contents: Node) -> None:
        if self.before_write:
            self.before_write()
        if self.tape:
            contents = self.tape.as_written(storage, contents)
        if storage.is_draw and contents.device not in (None, "cpu") and storage not in self._sealed_writes:
            self._as_temporary(storage)
        if storage.real is not None:
            if contents.device not in (None, storage.real.device) and (
                contents.shape or contents.device != "cpu"
            ):
                where = f"{self.provenance(contents)} on {contents.device}"
                raise self.mismatch([f"{storage.name!r} on {storage.real.device}", where])
            self.described(storage)
            self.written[storage] = self._read[storage] = None
            self.write_count += 1
        storage.node, storage.known = contents, None

    def _as_temporary(self, storage: Storage) -> None:
        """As in `noise *= x`, where x is on a GPU. The host's array is left behind."""
        self.written.pop(storage, None)
        self._read.pop(storage, None)
        self.outside.objects.forget_proxies(lambda proxy: proxy._storage is storage)
        storage.real = storage.source = storage.original = storage.origin = storage.slot = None
        storage.is_draw = storage.movable = storage.is_captured = False

    def note_change(self, storage: Storage) -> None:
        """Before a mirrored array is written."""
        kind = kind_of(storage.original)
        memory = kind.memory(storage.original) if kind and self.behind_copies else storage.real
        if any(may_overlap(memory, each) for each in self.behind_copies):
            raise ValueError(
                f"{storage.name!r} cannot be written: a tensor with its conjugate or negative bit set views "
                "that memory. Pass the tensor's resolve_conj().resolve_neg()"
            )
        if self.behind_copies:
            self.recorder.give_up(
                "it writes to an array, and reads a tensor whose conjugate or negative bit is set"
            )
        if kind:
            kind.require_changeable(storage.original)
            self.changed[storage] = storage.origin

    def aliases(self, storage: Storage) -> list[Storage]:
        mirrors = (other for other in list(self.storages) if other is not storage and other.real is not None)
        return [other for other in mirrors if may_overlap(storage.real, other.real)]

    def catch_up(self, storages: Iterable[Storage]) -> None:
        """Before an op uses these: carry out the recorded writes that it would see in another array."""
        mirrors = [storage for storage in storages if storage.real is not None]
        for target in [*self.written, *self._sealed_writes] if mirrors else ():
            for other in mirrors:
                if other is not target and may_overlap(other.real, target.real):
                    if self.tape or needs_staging(other.real) or needs_staging(target.real):
                        return self.flush()
                    if target in self.written:
                        return self.seal_live()
        return None

    def require_unwritten(self, storage: Storage) -> None:
        """Before the host reads a mirrored array: flushes if a recorded write could change it."""
        targets = [*self.written, *self._sealed_writes]
        if self.recorder.choose(lambda: any(may_overlap(storage.real, target.real) for target in targets)):
            self.flush()
        else:
            self.slots.guard_overlaps([storage.source], [target.source for target in targets])

    # Running what was recorded

    def _seal(self, wanted: Iterable[tuple[Node, Order]]) -> list[Node]:
        """End a piece, with the writes so far."""
        wanted = list(wanted)  # before the writes, which it may read, are cleared
        writes = []
        for storage in self.written:
            assert storage.slot is not None and storage.node is not None
            writes.append((storage.slot, storage.node))
        for storage in self.written:
            for each in (storage, *self.aliases(storage)):
                each.node = None
        self._sealed_writes += self.written
        self.written = {}
        return self.end_piece(wanted, writes)

    def seal_live(self) -> None:
        """Ends a piece, so that the writes so far happen before all that follows."""
        if self.tape:
            return self.flush()
        pending = [s for s in list(self.storages) if s.real is None and s.node not in self._claimed]
        nodes = self._seal((self.contents(storage), storage.order) for storage in pending)
        for storage, node in zip(pending, nodes, strict=True):
            # No rule may look through it, to operands that the writes have changed.
            storage.node = self.graph.alias(node)
            self._claimed.add(storage.node)
        self.kept = []  # the piece computes them

    def limit_footprint(self, operation: Operation) -> None:
        if not (self.tape or self.executor.deferrer) and self._footprint.is_filled_by(operation, self.facts):
            self.seal_live()

    def flush(
        self, event: Break | None = None, *, last: Iterable[Storage] | None = None, at_once: bool = False
    ) -> None:
        """Run all that was recorded. From here on, each live proxy mirrors a real array.

        The `last` flush computes only those. An error is raised `at_once` if it belongs to the latest op.
        """
        self._run_recorded(event, last, at_once)  # whose variables would keep dead storages
        if last is None:
            self.outside.release_arrays()

    def _run_recorded(self, event: Break | None, last: Iterable[Storage] | None, at_once: bool) -> None:
        recorder, is_replayed = self.recorder, self.recorder.is_behind
        if event:
            self.executor.allow_break(event)
        if last is None:
            self.outside.before_break()
        if last is None or self.may_fail:
            self.outside.objects.guard_distinct()
        recording, self.graph.recording = self.graph.recording, None
        if self.tape:
            self.tape.before_flush(event)
        live = list(self.storages) if last is None else dict.fromkeys([*last, *self.kept])
        pending = [storage for storage in live if storage.real is None]
        if last is None and self.default_device == "cpu" and not (self.tape or self.executor.deferrer):
            for storage in [
                each for each in pending if each.known is not None and not self.contents(each).device
            ]:
                storage.source = recorder.build(np.copy, storage.known)  # which needs no kernel
                storage.real, storage.movable = recorder.value(storage.source), True
                pending.remove(storage)
        nodes = self._seal((self.contents(storage), storage.order) for storage in pending)
        try:
            results = self._launched(pending, is_last=last is not None)
        except Exception as error:
            if at_once:
                self._drop_failed(pending)
                raise
            self.unwinding = Unwind(error)
            raise self.unwinding from None
        finally:
            if event and not is_replayed:
                self.executor.note_break(event)
        for storage, node in zip(pending, nodes, strict=True):
            if storage.tag in results:
                storage.source = results[storage.tag]
                storage.real = array = recorder.value(storage.source)
                storage.movable = node.device is None and type(array) is np.ndarray
        self._carry_over()
        self.graph.recording = recording

    def _launched(self, pending: list[Storage], *, is_last: bool) -> dict[Hashable, Expr]:
        recorder, executor, written = self.recorder, self.executor, list(dict.fromkeys(self._sealed_writes))
        self.flush_count += 1
        has_work = any(piece.results or piece.writes or piece.checks for piece in self.pieces)
        if recorder.is_behind:
            return recorder.launched(self.flush_count, has_work)
        if not has_work:
            self.slots.export_guards(self.arrays)
            return {}
        for storage in written:
            assert storage.slot is not None
            slots = tuple(
                other.slot
                for other in self._read
                if other is not storage and other.slot is not None and may_overlap(other.real, storage.real)
            )
            self.arrays[storage.slot] = self.arrays[storage.slot]._replace(overlaps=slots)
            if not is_last:
                self.make_private(storage)
        first_op = self.first_op if executor.keeps_effects and not executor.keeps_calls else 0
        program, inputs = self.finish(self.default_device, first_op), self.inputs
        sizes = self.slots.export_number_guards(self.arrays)
        self.slots.guard_overlaps([each.source for each in written], [each.source for each in self._read])
        plans, tags = executor.plans(program, inputs, sizes, dict(self.kinds)), tuple(s.tag for s in pending)
        step = Launch(plans, tuple(self.slots.sources), 0, tags, self.flush_count)
        if executor.deferrer:
            recorder.give_up("its arrays are lazy")
        with on_streams_of(self.kinds):
            return recorder.launch(step, lambda: untraced(executor.run, program, inputs, last=is_last))

    def make_private(self, storage: Storage) -> None:
        """Before an array may change, which in a dry run the caller's must not."""
        if not storage.is_private and (copy := self.executor.workable(storage.real)) is not storage.real:
            storage.real = storage.source = copy
            storage.is_private, storage.origin = True, None
            if storage.slot is not None:
                self.inputs[storage.slot] = copy

    def _carry_over(self) -> None:
        """Starts the next program, in whose terms the views that live on must be put."""
        slots = self.slots
        for storage in list(self.storages):
            storage.node, storage.slot = None if storage.real is not None else storage.node, None
        self._next_program()
        for proxy in list(self.views.values()):
            proxy._steps = tuple(
                step.evaluated(lambda n: self.imported(slots.exported(n))) for step in proxy._steps
            )

    def _drop_failed(self, pending: list[Storage]) -> None:
        """All before the op that failed was run earlier, so only its own results are missing."""
        for storage in pending:
            del self.storages[storage]
        self._carry_over()
