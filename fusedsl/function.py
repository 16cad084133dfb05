"""The `fuse` decorator, and the way of one call through the caches."""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from fusedsl import plain
from fusedsl.caches import CacheInfo, Caches, Entry
from fusedsl.chunked.reach import meets_dask_arrays
from fusedsl.driver.executor import Executable
from fusedsl.hosts import NoValues, Planning, Running
from fusedsl.misses import explain_miss
from fusedsl.options import Options, OptionValues
from fusedsl.plan import Plan
from fusedsl.runtime.arrays import Spec
from fusedsl.runtime.cuda.array import DeviceArray
from fusedsl.shortcuts import MISS, shortcut_to
from fusedsl.support.trees import Structure
from fusedsl.tracing.arguments import converted, flatten_call, trace_key
from fusedsl.tracing.body import Finished, run_body
from fusedsl.tracing.purity import Inlined
from fusedsl.tracing.session import active
from fusedsl.tracing.trace import Trace

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_log = logging.getLogger("fusedsl")


class FusedFunction(Inlined, Generic[P, R]):
    """A function that `fuse` has wrapped. Call it as you would the original."""

    __name__: str
    __qualname__: str
    last_miss: str | None  # why the latest call that missed the cache traced or planned

    def __init__(self, function: Callable[P, R], values: OptionValues) -> None:
        if not callable(function):
            raise TypeError(
                f"fuse takes a function, and options by keyword; it got a {type(function).__name__}"
            )
        if isinstance(function, FusedFunction):
            function, values = function.__wrapped__, function._values | values
        named = getattr(function, "func", function) if isinstance(function, functools.partial) else function
        functools.update_wrapper(self, named, updated=())
        self.__wrapped__ = function
        self._values, self._options = values, Options.checked(values)
        self._is_disabled = os.environ.get("FUSEDSL_DISABLE", "0") not in ("", "0")
        self._is_generator = inspect.isgeneratorfunction(function)  # its body runs after the call
        self._made_in = active.get()  # a traced body, whose stand-ins this function may have captured
        self.cache_clear()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not kwargs and (result := self._caches.shortcut(args)) is not MISS:
            return result  # type: ignore[no-any-return]
        caches = self._caches
        structure, leaves, inputs, key = _taken_apart(args, kwargs)
        for entry in caches.entries.get(key, ()):
            trace: Trace = entry.trace  # type: ignore[assignment]
            if trace.admit(inputs) is None and entry.is_steered_by(inputs):
                caches.hits += 1
                entry.used = caches.clock()
                if structure is None:
                    caches.shortcut = entry.shortcut = entry.shortcut or shortcut_to(entry, caches, args)
                return trace.make_outputs(leaves, inputs, entry.run(inputs))  # type: ignore[no-any-return]
            del inputs[len(leaves) :]
        return self._miss(key, args, kwargs, structure, leaves, inputs)  # type: ignore[no-any-return]

    def _miss(
        self,
        key: Hashable,
        args: Any,
        kwargs: Any,
        structure: Structure,
        leaves: Sequence[Any],
        inputs: list[Any],
    ) -> Any:
        if Spec in map(type, leaves):
            raise TypeError("a spec has no data: pass it to .plan(), or call with real arrays")
        if self._made_in and self._made_in is active.get() and DeviceArray not in map(type, inputs):
            return self.__wrapped__(*args, **kwargs)  # as part of that trace
        if meets_dask_arrays(self.__wrapped__, leaves) and not self._is_disabled and not self._is_generator:
            from fusedsl.chunked import calls

            return calls.call(self, args, kwargs)
        if self._is_disabled or self._is_generator or plain.obstacle(inputs):
            return plain.run(self.__wrapped__, args, kwargs, self._options.strict and not self._is_disabled)
        caches = self._caches
        caches.misses += 1
        host = Running(self._options, caches)
        found = self._traced(args, kwargs, structure, leaves, inputs, host)
        if isinstance(found, Finished):
            self.last_miss = f"the Python body runs on every call: {found.obstacle}"
            _log.info("%r: %s", self, self.last_miss)
            return found.result
        trace, executable = found
        entry: Entry = host.entry(key, executable, inputs, trace)
        return trace.make_outputs(leaves, inputs, entry.run(inputs))

    def _traced(
        self,
        args: Any,
        kwargs: Any,
        structure: Structure,
        leaves: Sequence[Any],
        inputs: list[Any],
        host: Running,
    ) -> tuple[Trace, Executable] | Finished:
        """A trace that serves this call, with `inputs` extended to its program's."""
        caches, is_call = self._caches, not isinstance(host, Planning)
        kinds = self._kinds(args, structure, leaves, inputs)
        if found := self._known_trace(kinds, leaves, inputs):
            if is_call:
                self.last_miss = "these shapes, strides or sizes had no plan yet; the trace was reused"
            return found
        if is_call:
            self.last_miss = explain_miss(caches.traces, kinds, inputs)
            _log.info("tracing %r: %s", self, self.last_miss)
        caches.body_runs += 1
        structure = structure or flatten_call(args, kwargs, [])
        outcome = run_body(
            self.__wrapped__, (args, kwargs), structure, leaves, inputs, host, keeps_effects=is_call
        )
        return outcome if isinstance(outcome, Finished) else (outcome, caches.add_trace(kinds, outcome))

    @staticmethod
    def _kinds(args: Any, structure: Structure, leaves: Sequence[Any], inputs: list[Any]) -> tuple[Any, ...]:
        return structure or len(args), *map(trace_key, leaves, inputs)

    def _known_trace(
        self, kinds: Hashable, leaves: Sequence[Any], inputs: list[Any]
    ) -> tuple[Trace, Executable] | None:
        for known, trace, executable in self._caches.traces:
            if known == kinds and trace.admit(inputs) is None and trace.fits(inputs):
                return trace, executable
            del inputs[len(leaves) :]
        return None

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arrays or specs would do. It changes no argument."""
        structure, leaves, inputs, _ = _taken_apart(args, kwargs)
        if meets_dask_arrays(self.__wrapped__, leaves) and not self._is_generator:
            from fusedsl.chunked import calls

            return calls.plan(self, args, kwargs)
        name = getattr(self, "__name__", type(self.__wrapped__).__name__)
        if obstacle := "it is a generator" if self._is_generator else plain.obstacle(inputs):
            return plain.plan(name, obstacle)
        host = Planning(self._options, self._caches, inputs)
        try:
            found = self._traced(args, kwargs, structure, leaves, inputs, host)
        except NoValues:
            return Plan(name, host.segments, complete=False, reruns_body="its graph breaks")
        if isinstance(found, Finished):
            return Plan(name, host.segments, reruns_body=found.obstacle)
        host.describe(found[1], inputs)
        host.require_all_overrides_used(len(host.segments))
        return Plan(name, host.segments)

    def with_options(self, **options: Unpack[OptionValues]) -> FusedFunction[P, R]:
        """A copy with these options changed, and empty caches."""
        return FusedFunction(self, options)

    def cache_info(self) -> CacheInfo:
        return self._caches.info()

    def cache_clear(self) -> None:
        """Forget this function's traces and plans, and zero its counters. Compiled kernels stay."""
        self._caches = Caches(self._options.cache_size, self._options.controls)
        self.last_miss = None

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: FusedFunction[Concatenate[Any, Q], R], instance: object, owner: Any = None
    ) -> FusedMethod[Q, R]: ...

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else FusedMethod(self, instance)

    def __reduce__(self) -> Any:
        from fusedsl.pickling import reduced

        return reduced(self)

    @functools.cached_property
    def _double(self) -> Any:
        from fusedsl.pickling import double_of

        return double_of(self.__wrapped__)

    def __repr__(self) -> str:
        return f"<fused {self.__wrapped__!r}>"


class FusedMethod(Inlined, Generic[P, R]):
    """A fused function bound to an instance, whose `plan` is bound too."""

    def __init__(self, function: FusedFunction[..., R], instance: Any) -> None:
        self.__func__, self.__self__ = function, instance
        self.__wrapped__ = MethodType(function.__wrapped__, instance)
        for name in ("__doc__", "__module__", "__annotations__"):  # or this class's own would be found
            setattr(self, name, getattr(function, name))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__func__(self.__self__, *args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.__func__.plan(self.__self__, *args, **kwargs)

    def with_options(self, **options: Unpack[OptionValues]) -> FusedMethod[P, R]:
        return FusedMethod(self.__func__.with_options(**options), self.__self__)

    def __reduce__(self) -> Any:
        return FusedMethod, (self.__func__, self.__self__)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__func__"), name)


def _taken_apart(args: Any, kwargs: Any) -> tuple[Structure, Sequence[Any], list[Any], Hashable]:
    """The call's structure, its leaves, those as a program takes them, and its plan's key.

    The structure is None for the usual call, whose arguments are all positional leaves.
    """
    if not kwargs:
        pairs = [converted(arg) for arg in args]
        parts = [part for _, part in pairs]
        if None not in parts:
            return None, args, [leaf for leaf, _ in pairs], tuple(parts)
    leaves: list[Any] = []
    structure = flatten_call(args, kwargs, leaves)
    pairs = [converted(leaf) for leaf in leaves]
    return structure, leaves, [leaf for leaf, _ in pairs], (*(part for _, part in pairs), structure)


@overload
def fuse(function: Callable[P, R], /, **options: Unpack[OptionValues]) -> FusedFunction[P, R]: ...
@overload
def fuse(**options: Unpack[OptionValues]) -> Callable[[Callable[P, R]], FusedFunction[P, R]]: ...


def fuse(function: Any = None, /, **options: Unpack[OptionValues]) -> Any:
    """Make a NumPy function run as fused kernels, on the device that its arguments live on."""
    if function is None:
        Options.checked(options)
        return functools.partial(FusedFunction, values=options)
    return FusedFunction(function, options)
