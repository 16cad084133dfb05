"""The one way out of a trace: stores, calls to code that is not traced, and the end of tracing."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, GeneratorType
from typing import Any

import numpy as np
from numpy._core.umath import _extobj_contextvar as _errstate

from fusedsl.errors import FusionError
from fusedsl.runtime.arrays import ARRAY_TYPES
from fusedsl.runtime.cuda.foreign import is_device_array
from fusedsl.runtime.deferred import Deferred
from fusedsl.runtime.kinds import kind_in, kind_of, note_writes
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import fresh, read
from fusedsl.tracing.breaks import on_host
from fusedsl.tracing.capture import external
from fusedsl.tracing.capture.copies import Copies
from fusedsl.tracing.capture.detaching import CellPair, Settler
from fusedsl.tracing.capture.journal import Journal
from fusedsl.tracing.capture.objects import Objects
from fusedsl.tracing.capture.recipes import Form, Recipes
from fusedsl.tracing.capture.releasing import MIN_WAITING, Releaser
from fusedsl.tracing.capture.values import module_of
from fusedsl.tracing.lazy import is_untraced
from fusedsl.tracing.numbers import peek
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import Break, Session, untraced
from fusedsl.tracing.sites import current_site, is_handled, starts_with_block, users_frame
from fusedsl.tracing.storage import evaluated_view

_KNOW_DEVICES = ("numba.cuda", "cuda", "cupy", "cupyx", "torch", "triton", "jax", "jaxlib", "fusedsl", "dask")
_get_errstate = _errstate.get
_QUIET = _errstate.get() if not {"raise", "call"} & set(np.geterr().values()) else None


def _loud_errors() -> str:
    """The kinds of floating-point error for which the caller wants an exception or a callback."""
    return " ".join(kind for kind, action in np.geterr().items() if action in ("raise", "call"))


class Outside:
    def __init__(self, session: Session, runs_hooks: Callable[[Any], bool]) -> None:
        self.session, self.recorder, self.executor = session, session.recorder, session.executor
        self.objects = Objects(session, runs_hooks)
        self.recipes = Recipes(session, self.objects)
        self.journal = Journal(self.objects, self.commit)
        self.outermost: FrameType | None = None  # the frame that called the body
        self.is_in_handler = False  # of a function whose loop this body is
        self.errstates: list[Any] = []  # each with its `settings`; NumPy is told of them only around a call
        self.settler: Settler | None = None  # once detached
        self._cell_pairs: list[CellPair] = []
        self._loud: list[str] = []
        self._loud_read_at = -1
        self._copies = Copies(session, self.objects)
        self._releaser = Releaser(session)
        self._callers_error = sys.exception()

    # Floating-point errors

    def _settings(self) -> dict[str, Any]:
        return {name: value for state in self.errstates for name, value in state.settings.items()}

    def under_errstate(self, function: Callable[..., Any]) -> Any:
        return (
            external.UnderErrstate(tuple(self._settings().items()), function) if self.errstates else function
        )

    def reports_float_errors(self) -> bool:
        if self._loud_read_at != self.recorder.python_effects:  # nothing else can change it
            self._loud, self._loud_read_at = self._read_loud_errors(), self.recorder.python_effects
        if not self.errstates:
            return bool(self._loud)
        actions = dict.fromkeys(self._loud, "raise") | self._settings()
        return any(action in ("raise", "call") for action in actions.values())

    def _read_loud_errors(self) -> list[str]:
        is_quiet = self.recorder.value(state := self.recorder.read(_get_errstate)) is _QUIET  # the quick test
        self.recorder.guard(state, "is" if is_quiet else "is not", _QUIET, "np.errstate changed")
        return [] if is_quiet else self.session.observed(_loud_errors, "np.errstate").split()

    # The order of effects

    def is_handled(self) -> bool:
        return self.is_in_handler or is_handled(self.outermost)

    def must_wait(self) -> bool:
        return bool(self.journal.stores or self.session.written) or self.is_handled()

    def before_failure(self) -> None:
        """Before an op that raises for some data."""
        if self.is_handled():
            self.session.flush()
        self.commit()
        if self.session.written:
            self.session.seal_live()

    def note_branch(self, location: str, taken: bool) -> None:
        self.executor.note_branch(location, taken)

    def commit(self) -> None:
        """Carries out the stores that wait."""
        if self.journal.stores:
            self.settle([], is_isolated=True)

    def settle(
        self,
        values: Sequence[Any],
        event: Break | None = None,
        *,
        is_isolated: bool = False,
        is_pure: bool = False,
        is_last: bool = False,
    ) -> None:
        """Makes these values, and all that the outside could see, real.

        What follows `is_isolated` if it touches no array but those among the values. If it `is_pure`, it
        sees nothing else at all, so the stores go on waiting. One of them may be waiting for its result.
        """
        session = self.session
        reached = list(self.recipes.reached(values if is_pure else [*values, *self.journal.values()]))
        if opaque := next((each for each in reached if not is_proxy(each)), None):
            return self.detach(
                f"it lets a {type(opaque).__name__} of its own out", values, may_restart=not is_last
            )
        proxies = [proxy for proxy in reached if not is_untraced(proxy)]
        storages = [proxy._storage for proxy in proxies]
        if not is_last:
            self.objects.guard_distinct()
        if is_last:
            session.flush(last=self._compacted(proxies))
        elif event or not is_isolated or session.may_fail or any(each.real is None for each in storages):
            session.flush(event)
        elif self._releaser.is_due(MIN_WAITING):  # the kernels that wait would keep all their inputs
            session.flush()
        else:
            session.slots.export_guards(session.arrays)
        if not is_pure and (not is_last or self.executor.keeps_effects):
            self._carry_out_stores(lambda value: self.recipes.operand(value, Form.RESULT))
        return None

    def release_arrays(self) -> None:
        self._releaser.release(self.objects, self.recipes)

    def _compacted(self, proxies: list[Proxy]) -> list[Any]:
        """Of a temporary that is seen through one view alone, only that view need be computed."""
        sharers = collections.Counter(proxy._storage for proxy in proxies)
        for proxy in proxies:
            if (
                proxy._steps
                and proxy._writeable
                and proxy._storage.real is None
                and sharers[proxy._storage] == 1
            ):
                proxy._storage, proxy._steps = fresh(read(proxy), proxy._order)._storage, ()
        return [proxy._storage for proxy in proxies]

    def _carry_out_stores(self, operand_of: Callable[[Any], Any]) -> None:
        session, recorder, keeps_effects = self.session, self.recorder, self.executor.keeps_effects
        if session.changed and not session.has_pending_effects and keeps_effects:
            recorder.effect(_note_writes, *session.changed.values(), stored=())
            session.changed = {}

        for function, target, args in self.journal.taken(
            lambda store: keeps_effects or self._copies.takes_stores(store.target.seen)
        ):
            session.tape.note_store(target.seen, self.recipes.reached(args))
            operands = [self.delivered(operand_of(arg)) for arg in args]
            recorder.effect(function, target.operand, *operands, stored=tuple(operands))

    def delivered(self, operand: Any) -> Any:
        """With the library's lazy arrays in place of the deferred ones."""
        deferrer = self.executor.deferrer
        return deferrer.delivered(self.recorder.value(operand)) if deferrer else operand

    # Calls

    def call_externally(
        self,
        callee: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        is_isolated: bool = False,
        only_holds: bool = False,
        frame: FrameType | None = None,
        cuts_gradient: bool = False,
    ) -> Any:
        """Hands over real values. A container `only_holds` them: it does not look inside."""
        session, module = self.session, module_of(self.objects.real(callee))
        package = "numba.cuda" if module.startswith("numba.cuda") else module.partition(".")[0]
        if package == "dask" and self.executor.deferrer and not self.recorder.has_effects:
            session.unwind("it uses dask.array itself")
        proxies = [each for each in self.recipes.reached([callee, *args, *kwargs.values()]) if is_proxy(each)]
        event, name = None, getattr(callee, "__name__", None) if not self.objects.find(callee) else None
        if proxies and not only_holds:
            for proxy in () if cuts_gradient else proxies:
                session.tape.release(proxy)
            device = (
                max(proxy.device for proxy in proxies if not is_untraced(proxy))
                if not any(map(is_untraced, proxies))
                else "cpu"
            )
            cause = "an array goes to code that cannot be traced"
            event = Break("", session.op_count, current_site().location, cause, device)
        library = kind_in(package) if event and event.device != "cpu" else None
        wrap = None
        if event and event.device != "cpu" and package not in _KNOW_DEVICES:
            wrap = functools.partial(_by_way_of_host, self.executor.overwrite)
        has_tensors = any(kind_of(each) for each in args)
        form = Form.RESULT if only_holds or has_tensors or package in _KNOW_DEVICES else Form.BARE
        is_isolated = is_isolated and (only_holds or not (proxies or session.has_pending_effects))
        if only_holds:
            session.tape.note_store(args[0], proxies)
        self.settle([callee, *args, *kwargs.values()], event, is_isolated=is_isolated)
        if not (only_holds or cuts_gradient):
            session.tape.release_objects([callee, *args, *kwargs.values()])
        return self._called(
            callee, args, kwargs, form, wrap, library, frame, f"the result of {name or 'a call'}"
        )

    def call_library(self, function: Any, args: Any, kwargs: Any, event: Break, *, is_pure: bool) -> Any:
        """One of NumPy's functions, for which there is no rule."""
        self.settle([*args, *kwargs.values()], event, is_pure=is_pure)
        self.session.tape.release_objects([*args, *kwargs.values()])
        wrap: Any = None
        if deferrer := self.executor.deferrer:
            wrap = functools.partial(_by_deferrer, deferrer, is_pure)
        elif event.device != "cpu" and is_pure:
            wrap = lambda _: external.by_library(event.device, event.name, self.executor.warned_about)  # noqa: E731
        elif event.device != "cpu":
            wrap = functools.partial(_by_way_of_host, self.executor.overwrite)
        with self._making_results():
            return self._called(function, args, kwargs, Form.BARE, wrap, None, None, "result")

    def call_loop(self, runner: Any, *args: Any) -> Any:
        with self._making_results():
            outcome = self._called(runner, args, {}, Form.STATE, None, None, None, "the end of the loop")
        self.executor.effort.loops_gain += runner.gain
        return outcome

    @contextlib.contextmanager
    def _making_results(self) -> Iterator[None]:
        """New arrays from here leave as those of kernels do: as the kind of array that the call was given."""
        before = set(self.session.storages)
        yield
        for storage in set(self.session.storages) - before:
            if type(storage.original) in ARRAY_TYPES and any(self.session.kinds.values()):
                storage.original = storage.origin = None

    def _called(
        self, callee: Any, args: Any, kwargs: Any, form: Form, wrap: Any, library: Any, frame: Any, label: str
    ) -> Any:
        session, recorder, values = self.session, self.recorder, [callee, *args, *kwargs.values()]
        frame = frame or users_frame()
        caller = external.caller_at(
            frame, has_keywords=bool(kwargs), is_logger=module_of(callee) == "logging"
        )
        caller = external.with_keywords(wrap(caller) if wrap else caller, tuple(kwargs))
        if self.settler:
            return caller(*map(self.settler, values))
        arrays = [
            each._storage for each in self.recipes.reached(values) if is_proxy(each) and not is_untraced(each)
        ]
        if (
            sys.exception() is not self._callers_error
        ):  # which the callee can see, and a replay would not have
            recorder.give_up("it calls untraced code while it handles an exception")
        for storage in arrays:
            session.make_private(storage)
        operands = [
            self.recipes.leaving(value, form, library)
            if is_proxy(value)
            else self.recipes.operand(value, form)
            for value in values
        ]
        if self.executor.deferrer and form is Form.RESULT:
            operands = [self.delivered(operand) for operand in operands]
        elif self.executor.deferrer and not wrap:
            operands = [map_leaves(_computed, recorder.value(operand)) for operand in operands]
        elif not self.executor.keeps_effects:
            operands = self._copies.for_call([*map(recorder.value, operands)], (each.real for each in arrays))
        self.executor.effort.handovers += 1
        layouts = [(storage.real.shape, storage.real.dtype) for storage in arrays]
        caller = external.on_streams(dict(session.kinds), self.under_errstate(caller))
        result = recorder.effect(caller, *operands, perform=functools.partial(untraced, caller))
        if layouts != [(storage.real.shape, storage.real.dtype) for storage in arrays]:
            self.detach("it changes the shape or the type of an array in place")
            return recorder.value(result)
        kind = type(recorder.value(result))
        if (
            hasattr(kind, "__del__")
            and kind is not GeneratorType
            and not is_device_array(recorder.value(result))
            and not starts_with_block(frame)
        ):
            self.detach(f"it makes a {kind.__name__} that acts when it is dropped, and a trace would hold it")
            return recorder.give_away(result)
        return self.objects.admit(
            result, f"{label} at {current_site().location}" if label != "result" else label, is_symbolic=True
        )

    # The end of tracing

    def detach(self, reason: str, values: Iterable[Any] = (), *, may_restart: bool = True) -> None:
        """The body goes on as plain Python. If it has had no effect yet, it starts again as that."""
        session, recorder, executor = self.session, self.recorder, self.executor
        if may_restart and self.may_run_plain() and not recorder.has_effects:
            session.unwind(reason)
        recorder.give_up(reason)
        if may_restart and session.tape:
            raise FusionError(f"a gradient cannot be taken past {current_site().location}: {reason}")
        if may_restart:
            executor.stop_short(reason)
        for selection in [each for each in session.selections.values() if not executor.deferrer]:
            selection._storage  # noqa: B018
        session.flush(last=list(session.storages) if not executor.keeps_effects else None)
        if not executor.keeps_effects:
            return
        settler = Settler(self.objects, self._real)
        self._carry_out_stores(settler)
        for frame in self.frames():
            settler.frame(frame)
        for value in values:
            settler(value)
        for state in self.errstates:
            state.tell_numpy()
        self.settler = settler
        self._cell_pairs = [CellPair(*pair) for pair in self.objects.replaced_cells()]
        session.close()

    def align_cells(self) -> None:
        """Before code that has no hooks may run."""
        for pair in self._cell_pairs:
            pair.agree()

    def frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.outermost:
            yield frame
            frame = frame.f_back

    def may_run_plain(self) -> bool:
        session = self.session
        devices = session.devices | {
            each.real.device for each in list(session.storages) if each.real is not None
        }
        is_on_host = devices <= {"cpu"} and not any(session.kinds.values())
        return self.executor.may_run_plain and is_on_host and not session.tape

    def _real(self, proxy: Proxy) -> Any:
        if not is_untraced(proxy) and proxy._storage.real is None:
            raise FusionError("this array was made inside a fused function, and never computed")
        if self.outermost is None:  # the call has ended
            array = evaluated_view(proxy._storage.real, proxy._steps, int, writeable=proxy._writeable)
            return array[()] if proxy._is_scalar else array
        return self.recorder.value(self.delivered(self.recipes.leaving(proxy, Form.RESULT)))

    def close(self) -> None:
        """Lets go of all that the call was given, for this and the session keep each other alive."""
        self.align_cells()
        self._cell_pairs = []
        self.session.close()
        self.outermost = self.session.unwinding = None
        self.recorder.forget()
        self.objects.forget()
        self.recipes, self.journal = Recipes(self.session, self.objects), Journal(self.objects, self.commit)
        self.settler, self._copies = Settler(self.objects, self._real), Copies(self.session, self.objects)
        self._callers_error = None

    def forwarded(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Serves a proxy that met code which has no hooks."""
        if self.session.is_open:
            self.session.tape.release(args[0])
            self.recorder.give_up("an array reaches code that cannot be watched")
            cause, location = "an array goes to code that cannot be traced", current_site().location
            self.settle(args, Break("", self.session.op_count, location, cause, args[0].device))
        args, kwargs = map_leaves(lambda x: self._real(x) if is_proxy(x) else peek(x), (tuple(args), kwargs))
        if function is methods.unseen:
            return args[0]
        return (
            args[0](on_host(args[1]), *args[2:]) if function is methods.demand else function(*args, **kwargs)
        )


def _note_writes(*arrays: Any) -> None:
    note_writes(arrays)


def _by_way_of_host(overwrite: external.Overwrite, caller: external.Caller) -> external.Caller:
    return functools.partial(external.by_way_of_host, lambda f, /, *a, **k: caller(f, *a, **k), overwrite)


def _by_deferrer(deferrer: Any, is_pure: bool, caller: external.Caller) -> external.Caller:
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_pure and any(type(x) is Deferred or deferrer.is_lazy(x) for x in leaves_of((args, kwargs))):
            return deferrer.call(function, args, kwargs)
        args, kwargs = map_leaves(_computed, (args, kwargs))
        return caller(function, *args, **kwargs)

    return call


def _computed(leaf: Any) -> Any:
    if type(leaf) is not Deferred:
        return leaf
    values = on_host(leaf)
    values.flags.writeable = False  # a write to this copy would be lost
    return values
