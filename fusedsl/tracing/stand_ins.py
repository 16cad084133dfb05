"""Stand-ins for namespaces and objects, which tell a watcher of each name that is read."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from fusedsl.runtime.kinds import kind_in
from fusedsl.support.trees import map_leaves
from fusedsl.tracing import methods, purity
from fusedsl.tracing.numbers import force
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.substitutes import for_use

Watcher: TypeAlias = Any  # the class of `watcher`, which imports this module
_MISSING = object()


class Globals(dict[str, Any]):
    """The globals of a function's copy. It stays empty, so that every read comes to `__missing__`."""

    def __init__(self, watcher: Watcher, real: dict[str, Any]) -> None:
        super().__init__(
            {name: real[name] for name in ("__name__", "__package__", "__spec__") if name in real}
        )
        self["__builtins__"] = {**vars(builtins), "__import__": self._import}
        self._watcher, self._real = watcher, real

    def __missing__(self, name: str) -> Any:
        watcher, space = self._watcher, self._real
        if name not in space:
            watcher.require(
                f"{watcher.key(name)} not in {watcher.root(space)}", f"the global {name!r} was defined"
            )
            space = vars(builtins)
        value = space[name]
        seen = watcher.watch(value, f"{watcher.root(space)}[{watcher.key(name)}]", name)
        return for_use(seen, sys._getframe(1)) if watcher.session.is_open else seen

    def _import(
        self, name: str, _globals: Any = None, _locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module = __import__(name, self._real, None, fromlist, level)
        return self._watcher.watch(module, self._watcher.root(module), module.__name__)


def globals_of(function: FunctionType) -> dict[str, Any]:
    """A function that a traced body defined has a stand-in for them."""
    space = function.__globals__
    return space._real if isinstance(space, Globals) else space


class Watched:
    """An object or module whose attribute reads are guarded, and whose writes go through to it."""

    __slots__ = ("_watched",)
    _watched: tuple[Watcher, Any, str, str]  # the watcher, the real object, its path and its name

    def __init__(self, watcher: Watcher, real: Any, path: str, label: str) -> None:
        object.__setattr__(self, "_watched", (watcher, real, path, label))

    def __getattribute__(self, name: str) -> Any:
        watched = watcher, real, path, label = object.__getattribute__(self, "_watched")
        if name == "_watched":
            return watched
        if name == "__class__" or not watcher.session.is_open:
            return getattr(real, name)
        if watcher.effects.is_tracked(real, name):
            return getattr(real, name)
        member = None if isinstance(real, ModuleType) else inspect.getattr_static(real, name, None)
        if isinstance(member, property) and member.fget:
            getter = f"{watcher.attribute(f'type({path})', name)}.fget"
            return watcher.watch(member.fget, getter, f"{label}.{name}")(self)
        if not purity.is_plain_attribute(member) and not isinstance(member, functools.cached_property):
            watcher.lose_sight(f"it reads {label}.{name}, which runs code that cannot be watched")
        value = getattr(real, name, _MISSING)
        if value is _MISSING:
            watcher.require(f"not hasattr({path}, {watcher.key(name)})", f"{label}.{name} was defined")
            return getattr(real, name)
        seen = watcher.watch(value, watcher.attribute(path, name), f"{label}.{name}")
        return for_use(seen, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        watcher, real, path, label = self._watched
        member = inspect.getattr_static(type(real), name, None)
        if isinstance(member, property) and member.fset:
            setter = f"{watcher.attribute(f'type({path})', name)}.fset"
            watcher.watch(member.fset, setter, f"{label}.{name}")(self, value)
        # `self.w -= step` ends by assigning the array that is there already.
        elif watcher.originals.get(id(value), _MISSING) is not getattr(real, name, None):
            watcher.give_up(f"it assigns {label}.{name}")
            watcher.effects.track_attribute(real, name)
            setattr(real, name, value)

    def __delattr__(self, name: str) -> None:
        watcher, real, _, label = self._watched
        watcher.give_up(f"it deletes {label}.{name}")
        watcher.effects.track_attribute(real, name)
        delattr(real, name)

    def __eq__(self, other: object) -> bool:
        return bool(_whole(self) == _whole(other))

    def __hash__(self) -> int:
        return hash(_whole(self))

    def __repr__(self) -> str:
        return repr(_whole(self))


class WatchedCallable(Watched):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watcher, real, path, label = self._watched
        return watcher.watch(type(real).__call__, f"type({path}).__call__", label)(self, *args, **kwargs)


class Opaque:
    """A callable that cannot be traced. It is handed real arrays, which breaks the graph."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if type(arg) is list:  # in place, for the callable may change it, as `heapq` does
                arg[:] = map(force, arg)
        args, kwargs = map_leaves(self._unwrapped, (args, kwargs))
        return self._real(*args, **kwargs)

    def _unwrapped(self, leaf: Any) -> Any:
        if is_proxy(leaf):
            if kind := self._kind_for(leaf):
                return leaf._session.dispatch(methods.hand_over, (leaf, kind), {})
            return leaf._session.dispatch(methods.expose, (leaf,), {})
        return leaf._real if issubclass(type(leaf), Opaque) else _whole(force(leaf))

    def _kind_for(self, array: Any) -> Any:
        """CuPy and PyTorch get their own arrays, but a NumPy array stays one."""
        homes = (getattr(each, "__module__", None) for each in (self._real, *type(self._real).__mro__))
        kind = next(filter(None, (kind_in(str(home).partition(".")[0]) for home in homes)), None)
        if kind is None or array.device != "cpu":
            return kind
        return kind if array._kind() is kind and getattr(self._real, "__name__", "") != "from_numpy" else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, key: Any) -> Any:
        return Opaque(self._real[key])

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __eq__(self, other: object) -> bool:
        return bool(self._real == self._unwrapped(other))

    def __hash__(self) -> int:
        return hash(self._real)


def is_watched(value: Any) -> bool:
    return issubclass(type(value), Watched)


def _whole(value: Any) -> Any:
    """The real object, for a use that may depend on anything in it."""
    if not is_watched(value):
        return value
    watcher, real, _, label = value._watched
    if not isinstance(real, ModuleType):
        watcher.give_up(f"it compares, hashes or prints {label}")
    return real
