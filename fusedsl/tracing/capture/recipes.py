"""How what the body holds leaves it: as operands that make the real thing anew in each call.

An own list, dict or instance is made blank and then filled, and counts as outside from there on. In the run
that records this, the blank is the body's own object, so that nothing can tell two of them apart.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from fusedsl.graph.symbolic import Expr, given, pack
from fusedsl.runtime.kinds import kind_of
from fusedsl.tracing.bytecode.operations import MISSING, cell_contents
from fusedsl.tracing.capture.objects import DeviceScalar, Entry, Objects
from fusedsl.tracing.capture.values import BOUND_C_METHODS, is_builtin, is_fixed, is_plain_tuple
from fusedsl.tracing.numbers import SymbolicNumber, operand_of
from fusedsl.tracing.proxy import Proxy, is_proxy
from fusedsl.tracing.session import Session
from fusedsl.tracing.storage import viewer

MUTABLE_BASES = (object, list, dict, set, SimpleNamespace, collections.OrderedDict, collections.defaultdict)
_DESCRIBING = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__annotations__" if sys.version_info < (3, 14) else "__annotate__",
)
_REDUCED = (zip, enumerate, map, filter, functools.partial, MethodType, *BOUND_C_METHODS)


class Form(enum.Enum):
    BARE = "ndarrays and DeviceArrays"
    RESULT = "of the kinds that the call was given"
    STATE = "between the turns of a loop: new arrays are bare, and scalars stay scalars"


class Remade:
    """An own object of the capture's, which says by itself how its real counterpart is made."""

    def recipe(self) -> tuple[Any, ...]:
        """A function, and its arguments."""
        raise NotImplementedError


def compiled_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if is_builtin(base))


def attributes_of(instance: Any) -> dict[str, Any]:
    """Those in its dictionary and in its slots."""
    kind: type = type(instance)
    found = dict(object.__getattribute__(instance, "__dict__")) if kind.__dictoffset__ else {}
    spaces = (
        vars(base) for base in kind.__mro__ if "__slots__" in vars(base) or base is collections.defaultdict
    )
    for name, member in itertools.chain.from_iterable(space.items() for space in spaces):
        if type(member) is MemberDescriptorType:
            try:
                found[name] = member.__get__(instance)
            except AttributeError:  # an empty slot
                continue
    return found


def contents_of(value: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The items and attributes of a mutable object, if that is all there is to it."""
    if type(value) is CellType:
        return [each for each in [cell_contents(value)] if each is not MISSING], {}
    base: Any = compiled_base(type(value))
    if base not in MUTABLE_BASES or isinstance(value, Remade):
        return None
    if issubclass(base, dict):
        return [*itertools.chain.from_iterable(base.items(value))], attributes_of(value)
    return [*base.__iter__(value)] if base in (list, set) else [], attributes_of(value)


def fill(target: Any, names: tuple[str, ...], *parts: Any) -> None:
    split, base = len(parts) - len(names), compiled_base(type(target))
    items = parts[:split]
    if base is list:
        list.__setitem__(target, slice(None), items)
    elif base is set:
        set.update(target, items)
    elif base is CellType and items:
        target.cell_contents = items[0]
    elif issubclass(base, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(target, key, item)
    for name, value in zip(names, parts[split:], strict=True):
        if (
            type(target).__dictoffset__
            and type(getattr(type(target), name, None)) is not MemberDescriptorType
        ):
            object.__getattribute__(target, "__dict__")[name] = value
        else:
            object.__setattr__(target, name, value)


def recipe_of(value: Any) -> tuple[Any, ...] | None:
    """For an object that cannot change: a function that makes it, and the arguments."""
    kind: Any = type(value)
    if is_plain_tuple(kind):
        return (pack, *value) if kind is tuple else (_named_tuple, kind, *value)
    if kind is slice:
        return slice, value.start, value.stop, value.step
    if kind is frozenset:
        return frozenset, tuple(value)
    if kind is FunctionType:
        attributes = {name: getattr(value, name) for name in (*_DESCRIBING, "__kwdefaults__")}
        return _function, value.__code__, value.__defaults__, value.__closure__, attributes | vars(value)
    if kind is MethodType:
        return MethodType, value.__func__, value.__self__
    if kind is functools.partial:
        return _partial, value.func, value.args, value.keywords, dict(vars(value))
    if isinstance(value, Warning) and value.__traceback__ is None:
        return _warning, kind, value.args, dict(vars(value))
    if kind in _REDUCED:
        maker, args, *state = value.__reduce__()
        return (_strict_zip if state else maker), *args
    return value.recipe() if isinstance(value, Remade) else None


def _named_tuple(kind: Any, *items: Any) -> Any:
    return tuple.__new__(kind, items)


def _function(names: dict[str, Any], code: Any, defaults: Any, cells: Any, attributes: dict[str, Any]) -> Any:
    function = FunctionType(code, names, None, defaults, cells)
    for name, value in attributes.items():
        setattr(function, name, value)
    return function


def _partial(function: Any, args: Any, kwargs: Any, attributes: dict[str, Any]) -> Any:
    vars(made := functools.partial(function, *args, **kwargs)).update(attributes)
    return made


def _warning(kind: Any, args: Any, attributes: dict[str, Any]) -> Any:
    vars(made := compiled_base(kind).__new__(kind, *args)).update(attributes)
    return made


def _strict_zip(*iterators: Any) -> Any:
    return zip(*iterators, strict=True)


def _blank(kind: Any) -> Any:
    return CellType() if kind is CellType else compiled_base(kind).__new__(kind)


class Recipes:
    def __init__(self, session: Session, objects: Objects) -> None:
        self._session, self._recorder, self._objects = session, session.recorder, objects
        self._arrays: dict[tuple[int, Any], tuple[Proxy, Any]] = {}

    def proxies(self) -> list[Proxy]:
        """Each as often as this refers to it."""
        return [proxy for proxy, _ in self._arrays.values() if type(proxy) is Proxy]

    def forget_proxies(self, is_unused: Callable[[Proxy], bool]) -> None:
        gone = {id(proxy) for proxy in self.proxies() if is_unused(proxy)}
        self._arrays = {key: each for key, each in self._arrays.items() if key[0] not in gone}

    def reached(self, values: Iterable[Any]) -> Iterator[Any]:
        """The proxies in these, and the own objects that have no recipe."""
        pending, visited = list(values), {}
        while pending:
            value = pending.pop()
            if id(value) in visited or type(value) is SymbolicNumber:
                continue
            visited[id(value)] = value
            if is_proxy(value):
                yield value
            elif type(value) is np.ndarray or is_fixed(value) or self._objects.find(value):
                continue
            elif recipe := recipe_of(value):
                pending += recipe[1:]
            elif contents := contents_of(value):
                pending += [*contents[0], *contents[1].values()]
            else:
                yield value

    def operand(self, value: Any, form: Form, depth: int = 1) -> Any:
        """Once each proxy in it mirrors an array. A loop's variables lie at that `depth` in tuples."""
        recorder, objects = self._recorder, self._objects
        if type(value) is SymbolicNumber:
            return operand_of(value)
        if is_proxy(value):
            return self.leaving(value, form)
        if entry := objects.find(value):
            return entry.operand
        if is_fixed(value):
            return value
        if type(value) is np.ndarray:  # a constant that NumPy made
            return recorder.build(np.copy, value)
        if recipe := recipe_of(value):
            inner = Form.RESULT if form is Form.STATE and not depth else form
            operands = [self.operand(part, inner, max(depth - 1, 0)) for part in recipe[1:]]
            if entry := objects.find(value):  # it refers to itself
                return entry.operand
            made = recorder.build(
                recipe[0], *([value.__globals__] if type(value) is FunctionType else []), *operands
            )
            objects.note_made(value)
            return objects.enter(Entry(value, made, type(value).__name__)).operand
        contents = contents_of(value)
        assert contents
        blank = recorder.build(_blank, type(value), made=value)
        objects.enter(Entry(value, blank, f"a {type(value).__name__}"))
        # What is inside may be kept, so it is as the caller would want to find it.
        inner = Form.RESULT if form is Form.STATE else form
        parts = [self.operand(part, inner) for part in (*contents[0], *contents[1].values())]
        if parts:
            recorder.build(fill, blank, tuple(contents[1]), *parts)
        return blank

    def array(self, proxy: Proxy) -> Any:
        """The ndarray, NumPy scalar or DeviceArray."""
        proxy._storage.is_draw = False
        return self._once(proxy, Form.BARE, lambda: self._bare(proxy))

    def leaving(self, proxy: Proxy, form: Form, library: Any = None) -> Any:
        """As an array of that `library`, if one is given. Whoever gets it may keep it and change it."""
        if (lazy_array := vars(proxy).get("_array")) is not None:
            return lazy_array
        storage, bare = proxy._storage, self.array(proxy)
        storage.known = None
        is_given = storage.origin is not None and not proxy._is_scalar  # it keeps its kind, as do views of it
        own = kind_of(storage.original) if is_given else None
        of_results = (
            self._session.kinds.get(storage.real.device) if form is Form.RESULT and not is_given else None
        )
        kind, operand = library or (None if form is Form.BARE else own or of_results), bare
        if proxy._is_scalar and form is Form.STATE and storage.real.device != "cpu":
            return self._recorder.build(DeviceScalar, bare)
        if is_given and kind is own and form is not Form.BARE and not (proxy._steps or storage.is_window):
            operand = storage.origin
        elif kind and not self._session.executor.deferrer:
            wrapping = (own.wrap_view, bare, storage.origin) if own and kind is own else (kind.wrap, bare)
            operand = self._once(proxy, kind, lambda: self._recorder.build(*wrapping))
        if not isinstance(self._recorder.value(operand), np.generic) or self._session.tape.varies(proxy):
            self._objects.enter(Entry(proxy, operand, storage.name))
        return operand

    def _once(self, proxy: Proxy, key: Any, make: Callable[[], Any]) -> Any:
        key = key, proxy._storage.is_private
        if (id(proxy), key) not in self._arrays:
            self._arrays[id(proxy), key] = proxy, make()
        return self._arrays[id(proxy), key][1]

    def _bare(self, proxy: Proxy) -> Any:
        recorder, storage, sizes = self._recorder, proxy._storage, []

        def numbered(size: Any) -> Any:
            if type(size) is not Expr:
                return size
            sizes.append(self._session.slots.exported(size))
            return given(len(sizes) - 1)

        operand = storage.source
        if proxy._steps:
            steps = tuple(step.evaluated(numbered) for step in proxy._steps)
            operand = recorder.build(viewer(steps, writeable=proxy._writeable), operand, *sizes)
            self._session.executor.effort.handovers += 1
        elif storage.is_window and any(made is operand for _, made in self._arrays.values()):
            operand = recorder.build(operator.getitem, operand, ...)  # each `y[t]` is an object of its own
        is_host_scalar = proxy._is_scalar and type(storage.real) is np.ndarray
        return recorder.build(operator.getitem, operand, ()) if is_host_scalar else operand
