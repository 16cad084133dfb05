"""Items, and the built-in containers. An own one is used as it is. An outside one is read item by item."""

from __future__ import annotations

import collections
import enum
import operator
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

from fusedsl.support.trees import map_leaves
from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.bytecode.operations import MISSING
from fusedsl.tracing.capture import numpy_calls, polyfills
from fusedsl.tracing.capture.attributes import call_special, overrides
from fusedsl.tracing.capture.gate import MAPPINGS, SEQUENCES, SETS, UNKNOWN, Gate, handles, handles_each
from fusedsl.tracing.capture.iteration import as_iterable, is_long
from fusedsl.tracing.capture.journal import WHOLE, Store
from fusedsl.tracing.capture.pure import evaluated, is_data
from fusedsl.tracing.capture.recipes import Form, compiled_base
from fusedsl.tracing.capture.values import is_builtin, is_fixed, is_plain_tuple
from fusedsl.tracing.numbers import SymbolicNumber, compute, force, is_number, peek
from fusedsl.tracing.proxy import is_proxy, length

_CONTAINERS = (*SEQUENCES, *SETS, *MAPPINGS)
_ONLY_READ = (collections.deque, MappingProxyType, bytearray)


def _methods(names: str, *kinds: type) -> set[Any]:
    return {getattr(kind, name) for kind in kinds for name in names.split() if hasattr(kind, name)}


@handles(ops.as_key)
def as_key(gate: Gate, key: Any, /) -> Any:
    """What an own dict or set may hold for it."""
    kind: Any = type(key)
    if is_proxy(key):
        return force(gate.as_number(key)) if key._is_scalar else key
    if is_plain_tuple(kind) and not gate.is_shut(key):
        return map_leaves(lambda each: as_key(gate, each), key, lambda each: not is_plain_tuple(type(each)))
    if kind is not SymbolicNumber and not is_fixed(key):
        gate.objects.pin(key)
        if overrides(kind, "__hash__") and kind.__hash__ and not isinstance(key, enum.Enum):
            gate.unwatched(f"hashes a {kind.__name__}")
    return force(key)


def _setter(mapping: Any) -> Any:
    """Unlike a dict's methods, an `OrderedDict`'s go through a subclass's `__setitem__`."""
    return operator.setitem if isinstance(mapping, collections.OrderedDict) else dict.__setitem__


def _index(gate: Gate, key: Any) -> Any:
    """For a list or a tuple."""
    if type(key) is slice:
        return slice(*(_index(gate, each) for each in (key.start, key.stop, key.step)))
    return key if type(key) is SymbolicNumber or is_fixed(key) else gate.call(operator.index, key)


def _hashable(gate: Gate, key: Any) -> Any:
    """With numbers for its scalars. One that stayed on a device would be hashed by its identity."""
    if type(key) is tuple and any(map(is_proxy, gate.leaves(key))):
        return tuple(_hashable(gate, each) for each in key)
    return gate.as_number(key) if is_proxy(key) and key._is_scalar else key


def _key_operand(gate: Gate, key: Any) -> Any:
    """MISSING if a lookup of it could run the user's code."""
    key = _hashable(gate, key)
    leaves = gate.leaves(key) if type(key) is tuple else [key]
    for leaf in leaves:
        is_identity = gate.objects.find(leaf) and (
            (
                not overrides(type(leaf), "__hash__")
                and compiled_base(type(leaf)) in (object, type, FunctionType)
            )
            or isinstance(leaf, enum.Enum)
        )
        if is_proxy(leaf) or not (type(leaf) is SymbolicNumber or is_fixed(leaf) or is_identity):
            return MISSING
    return gate.recipes.operand(key, Form.BARE)


def _stored(gate: Gate, entry: Any, key: Any) -> Any:
    if type(entry.seen) in MAPPINGS and is_fixed(key):
        return gate.journal.stored(entry, key)
    if type(entry.seen) is list and type(key) is int and key >= 0:
        return gate.journal.stored(entry, key)
    gate.journal.before_reading_all(entry, values=True)
    return MISSING


def _by_class(name: str, function: Any) -> Any:
    """The handler of an operator, which finds the method that it stands for."""

    def handler(gate: Gate, owner: Any, /, *args: Any) -> Any:
        kind = type(owner)
        if is_proxy(owner):
            return function(owner, *args)
        if kind is SymbolicNumber or (is_fixed(owner) and kind not in _CONTAINERS):
            return (
                numpy_calls.subscripted(gate, owner, *args)
                if numpy_calls.takes_slices(owner)
                else evaluated(gate, function, (owner, *args), {})
            )
        if overrides(kind, name):
            result = call_special(gate, owner, name, *args)
            return gate.call(operator.truth, result) if function is operator.contains else result
        base = compiled_base(kind)
        if base in (*_CONTAINERS, *_ONLY_READ) and hasattr(base, name):
            return gate.call(getattr(base, name), owner, *args)
        if name == "__contains__" and gate.member(kind, name) is MISSING:
            return gate.call(polyfills.position, owner, *args) >= 0
        return UNKNOWN

    return handler


for _function in (operator.getitem, operator.setitem, operator.delitem, operator.contains):
    handles(_function)(_by_class(f"__{_function.__name__}__", _function))


@handles(len)
def _len(gate: Gate, sized: Any, /) -> Any:
    if is_proxy(sized):
        return length(sized)
    if type(sized) is SymbolicNumber or is_fixed(sized):
        return compute(len, sized)
    if overrides(type(sized), "__len__"):
        return gate.call(operator.index, call_special(gate, sized, "__len__"))
    return _stored_length(gate, sized)


@handles(*_methods("__len__", *_CONTAINERS))
def _stored_length(gate: Gate, sized: Any, /) -> Any:
    base: Any = compiled_base(type(sized))
    if base not in (*_CONTAINERS, *_ONLY_READ):
        return UNKNOWN
    if not gate.is_shut(sized) or (entry := gate.objects.find(sized)) is None:
        return base.__len__(sized)
    gate.journal.before_reading_all(entry)
    return gate.objects.admit(
        gate.recorder.read(len if base is type(sized) else base.__len__, entry.operand), f"len({entry.label})"
    )


@handles_each(*_methods("__getitem__", *SEQUENCES, collections.deque, bytearray))
def _item_at(method: Any, gate: Gate, items: Any, key: Any, /) -> Any:
    key, entry = _index(gate, key), gate.objects.find(items)
    if type(key) is slice:
        if is_long(gate, items) or (gate.is_shut(items) and type(items) not in SEQUENCES):
            return UNKNOWN
        return method(gate.opened(items), map_leaves(force, key))
    if type(key) is SymbolicNumber and entry is None and is_fixed(items):
        return compute(operator.getitem, items, key)
    if not gate.is_shut(items) and (
        entry is None or type(key) is not SymbolicNumber or not all(map(is_number, items))
    ):
        return method(items, force(key))
    return _item(method, gate, items, key)


@handles_each(dict.__getitem__, MappingProxyType.__getitem__)
def _item_under(method: Any, gate: Gate, mapping: Any, key: Any, /) -> Any:
    kind = type(mapping)
    if hasattr(kind, "__missing__") and not gate.call(dict.__contains__, mapping, key):
        if overrides(kind, "__missing__"):
            return call_special(gate, mapping, "__missing__", key)
        if gate.is_shut(mapping) or mapping.default_factory is None:
            return UNKNOWN
        dict.__setitem__(mapping, as_key(gate, key), gate.call(mapping.default_factory))
    return _item(method, gate, mapping, key) if gate.is_shut(mapping) else method(mapping, as_key(gate, key))


def _item(method: Any, gate: Gate, container: Any, key: Any) -> Any:
    entry, operand = gate.objects.find(container), _key_operand(gate, key)
    if operand is MISSING or entry is None:
        return UNKNOWN
    if (stored := _stored(gate, entry, key)) is not MISSING:
        return stored
    function = operator.getitem if is_builtin(type(container)) else method
    step = f"[{key!r}]" if is_fixed(key) else "[...]"
    return gate.read(entry, step, function, operand, is_symbolic=type(key) is SymbolicNumber)


@handles_each(*_methods("__contains__", dict, *SETS, MappingProxyType))
def _has_key(method: Any, gate: Gate, container: Any, key: Any, /) -> Any:
    if (entry := gate.objects.find(container)) is None:
        return method(container, as_key(gate, key))
    if (operand := _key_operand(gate, key)) is MISSING:
        return UNKNOWN
    return _stored(gate, entry, key) is not MISSING or gate.read(entry, "'s having a key", method, operand)


@handles(*_methods("__contains__", *SEQUENCES))
def _has_item(gate: Gate, items: Any, item: Any, /) -> Any:
    if is_fixed(items) and is_fixed(peek(item)):
        return compute(operator.contains, items, item)
    return UNKNOWN if is_long(gate, items) else gate.call(polyfills.position, items, item) >= 0


@handles(dict.get, MappingProxyType.get)
def _get(gate: Gate, mapping: Any, key: Any, default: Any = None, /) -> Any:
    base: Any = compiled_base(type(mapping))
    return (
        gate.call(base.__getitem__, mapping, key) if gate.call(base.__contains__, mapping, key) else default
    )


@handles(*_methods("setdefault", *MAPPINGS))
def _set_default(gate: Gate, mapping: Any, key: Any, default: Any = None, /) -> Any:
    if not gate.call(dict.__contains__, mapping, key):
        gate.call(_setter(mapping), mapping, key, default)
    return gate.call(dict.__getitem__, mapping, key)


@handles_each(*_methods("__setitem__", list, *MAPPINGS))
def _set_item(method: Any, gate: Gate, container: Any, key: Any, value: Any, /) -> Any:
    entry, is_list = gate.objects.find(container), isinstance(container, list)
    key = _index(gate, key) if is_list else _hashable(gate, key)
    if entry is None:
        value = list(as_iterable(gate, value)) if type(key) is slice else value
        return method(container, map_leaves(force, key) if is_list else as_key(gate, key), value)
    if type(key) is slice or (operand := _key_operand(gate, key)) is MISSING:
        return UNKNOWN
    if is_list and _stored(gate, entry, key) is MISSING:
        gate.recorder.read(list.__getitem__, entry.operand, operand)  # which raises if the store would
    is_named = is_builtin(type(container)) and is_fixed(key) and not (is_list and key < 0)
    return gate.journal.add(
        Store(method, entry, (key, value)),
        key if is_named else WHOLE,
        resizes=not is_list and not gate.call(dict.__contains__, container, key),
    )


@handles_each(list.append, collections.deque.append)
def _append(method: Any, gate: Gate, items: Any, item: Any, /) -> Any:
    if (entry := gate.objects.find(items)) is None:
        return method(items, item)
    return gate.journal.add(Store(method, entry, (item,)), WHOLE, resizes=True)


@handles(list.extend)
def _extend(gate: Gate, items: Any, more: Any, /) -> Any:
    if is_long(gate, more):
        return UNKNOWN
    for item in list(as_iterable(gate, more)):
        gate.call(list.append, items, item)
    return None


@handles(*_methods("update __init__", dict, collections.OrderedDict))
def _update(gate: Gate, mapping: Any, other: Any = (), /, **named: Any) -> Any:
    if is_long(gate, other):
        return UNKNOWN
    pairs = (
        _as_mapping(gate, other).items() if gate.call(hasattr, other, "keys") else as_iterable(gate, other)
    )
    for key, value in (*(as_iterable(gate, pair) for pair in pairs), *named.items()):
        gate.call(_setter(mapping), mapping, key, value)
    return None


@handles(ops.as_mapping)
def _as_mapping(gate: Gate, mapping: Any, /) -> Any:
    if type(mapping) in MAPPINGS:
        return gate.opened(mapping)
    if compiled_base(type(mapping)) is dict and not overrides(type(mapping), "__iter__"):
        return {
            as_key(gate, key): gate.call(dict.__getitem__, mapping, key) for key in as_iterable(gate, mapping)
        }
    if not gate.call(hasattr, mapping, "keys"):
        return force(mapping) if not gate.is_shut(mapping) else None  # which Python refuses
    keys = as_iterable(gate, gate.call(gate.call(getattr, mapping, "keys")))
    return {as_key(gate, key): gate.call(operator.getitem, mapping, key) for key in keys}


@handles_each(
    *_methods(
        "pop popitem insert clear reverse copy __delitem__ add discard remove move_to_end",
        list,
        set,
        *MAPPINGS,
    ),
    *_methods("pop popleft appendleft clear", collections.deque),
)
def _rearrange(method: Any, gate: Gate, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ == "copy" and type(container) in (list, dict) and not is_long(gate, container):
        container = gate.opened(container)
    if args and isinstance(container, dict | set):
        args = _hashable(gate, args[0]), *args[1:]
    if gate.is_shut(container) or (method is list.remove and not is_data(gate, (container, args))):
        return gate.call_externally(method, (container, *args), kwargs, is_isolated=True, only_holds=True)
    first = [
        map_leaves(force, _index(gate, key))
        if isinstance(container, list) and method is not list.remove
        else as_key(gate, key)
        for key in args[:1]
    ]
    return method(container, *first, *args[1:], **kwargs)


@handles_each(
    *_methods("index count", *SEQUENCES),
    *_methods("union intersection difference issubset issuperset isdisjoint", *SETS),
)
def _ask(method: Any, gate: Gate, /, *args: Any) -> Any:
    return evaluated(gate, method, args, {})


@handles(list.sort)
def _sort(gate: Gate, items: Any, /, **kwargs: Any) -> Any:
    return (
        UNKNOWN
        if gate.is_shut(items)
        else list.__setitem__(items, slice(None), gate.call(sorted, items, **kwargs))
    )


@handles(set.update)
def _add_all(gate: Gate, members: Any, /, *others: Any) -> Any:
    return (
        UNKNOWN if gate.is_shut(members) else set.update(members, *(gate.call(set, each) for each in others))
    )


# Making them


@handles_each(*SEQUENCES, *SETS)
def _collected(kind: Any, gate: Gate, items: Any = (), /) -> Any:
    if is_long(gate, items) or (
        kind in SETS and type(items) in SETS and gate.is_shut(items)
    ):  # for its order
        return gate.call_externally(kind, (items,), {}, is_isolated=True, only_holds=True)
    items = as_iterable(gate, items)
    return kind(items if kind in SEQUENCES else [as_key(gate, item) for item in items])


@handles(tuple.__new__)
def _new_tuple(gate: Gate, kind: Any, items: Any = (), /) -> Any:
    return tuple.__new__(kind, as_iterable(gate, items)) if is_plain_tuple(kind) else UNKNOWN


@handles(list.__init__)
def _new_list(gate: Gate, own: Any, items: Any = (), /) -> Any:
    return UNKNOWN if gate.is_shut(own) else list.__init__(own, as_iterable(gate, items))


@handles_each(*MAPPINGS)
def _new_mapping(kind: Any, gate: Gate, /, *args: Any, **named: Any) -> Any:
    own = args[: kind is collections.defaultdict]
    mapping = kind(*own)
    return UNKNOWN if _update(gate, mapping, *args[len(own) :], **named) is UNKNOWN else mapping


@handles(SimpleNamespace)
def _new_namespace(gate: Gate, /, *args: Any, **named: Any) -> Any:
    return UNKNOWN if args else SimpleNamespace(**named)


@handles(ops.build_dict)
def _build_dict(gate: Gate, *items: Any) -> Any:
    return {as_key(gate, key): value for key, value in zip(items[::2], items[1::2], strict=True)}


@handles(ops.build_set)
def _build_set(gate: Gate, *items: Any) -> Any:
    return {as_key(gate, item) for item in items}
