"""Handlers for what makes, advances and consumes iterators."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from types import GeneratorType
from typing import Any

from fusedsl.support.trees import map_leaves
from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.bytecode.operations import MISSING
from fusedsl.tracing.capture import polyfills
from fusedsl.tracing.capture.attributes import call_special, overrides
from fusedsl.tracing.capture.gate import MAPPINGS, SEQUENCES, SETS, UNKNOWN, Gate, handles, handles_each
from fusedsl.tracing.capture.iterators import (
    Callback,
    Indexed,
    Keys,
    Pooled,
    Pulled,
    Queued,
    Remembering,
    Reversed,
    View,
    is_window_of_arrays,
)
from fusedsl.tracing.capture.recipes import Remade
from fusedsl.tracing.capture.values import MAX_ITEMS, is_builtin, is_fixed
from fusedsl.tracing.numbers import PYTHON_NUMBERS, SymbolicNumber, compute, force, peek
from fusedsl.tracing.proxy import is_proxy


@handles_each(*{getattr(kind, name) for kind in MAPPINGS for name in ("keys", "values", "items")})
def _view(method: Any, gate: Gate, mapping: Any, /) -> Any:
    return View(gate, mapping, method.__name__) if isinstance(mapping, dict) else UNKNOWN


def remaining(iterator: Any) -> tuple[Any, Any] | None:
    """How many items are to come, and from which sequence. None if that cannot be told."""
    if type(iterator) in (Indexed, Keys, Queued):
        return iterator.remaining(), iterator.source
    if type(iterator) not in (zip, enumerate, map):
        return None
    counts = [remaining(each) for each in iterator.__reduce__()[1] if hasattr(type(each), "__next__")]
    return min(filter(None, counts), key=lambda count: peek(count[0]), default=None)


@handles(ops.delegate)
def _delegate(gate: Gate, items: Any, /) -> Any:
    if type(items) is GeneratorType and gate.is_shut(items):  # what is sent to it would pass no hook
        gate.detach("it delegates to a generator from outside")
        return items
    return iterator(gate, items)


@handles(ops.iterator, iter)
def iterator(gate: Gate, items: Any, /, *sentinel: Any) -> Any:
    kind, is_outside = type(items), gate.is_shut(items)
    if sentinel:
        return Pulled(gate, gate.call_externally(iter, (items, *sentinel), {}))
    if is_proxy(items):
        if items.ndim:
            return Indexed(gate, items)
        raise TypeError(
            f"'numpy.{items.dtype}' object is not iterable"
            if items._is_scalar
            else "iteration over a 0-d array"
        )
    if kind is SymbolicNumber or (is_fixed(items) and kind not in SETS):
        iter(peek(items))
        return Indexed(gate, items)
    if not is_outside and (
        isinstance(items, Pulled | View) or (is_builtin(kind) and hasattr(kind, "__next__"))
    ):
        return iter(items)
    if overrides(kind, "__iter__"):
        made = call_special(gate, items, "__iter__")
        return Pulled(gate, made) if gate.is_shut(made) or overrides(type(made), "__next__") else made
    if issubclass(kind, (*SEQUENCES, *SETS, dict)):
        return _of_container(gate, items)
    if is_window_of_arrays(gate, items):
        return Queued(gate, items)
    if (
        gate.member(kind, "__iter__") is MISSING
        and overrides(kind, "__getitem__")
        and not isinstance(items, Remade)
    ):
        return gate.call(polyfills.by_index, items)
    return Pulled(
        gate, gate.call_externally(iter, (items,), {}, is_isolated=is_builtin(kind), only_holds=True)
    )


@handles(*{kind.__iter__ for kind in (*SEQUENCES, *SETS, *MAPPINGS)})
def _of_container(gate: Gate, items: Any, /) -> Any:
    return Indexed(gate, items) if isinstance(items, SEQUENCES) else Keys(gate, items)


@handles(ops.as_iterable)
def as_iterable(gate: Gate, items: Any, /) -> Any:
    """For code that takes all the items at once."""
    is_plain = type(items) in (*SEQUENCES, range) and not gate.is_shut(items)
    return items if is_plain else iterator(gate, items)


@handles(next)
def _next(gate: Gate, items: Any, /, *default: Any) -> Any:
    if overrides(type(items), "__next__") and not (isinstance(items, Pulled) and gate.is_shut(items)):
        try:
            return call_special(gate, items, "__next__")
        except StopIteration:
            if not default:
                raise
        return default[0]
    return UNKNOWN if gate.is_shut(items) or isinstance(items, Remade) else next(items, *default)


@handles_each(GeneratorType.send, GeneratorType.throw, GeneratorType.close, GeneratorType.__next__)
def _resume(method: Any, gate: Gate, generator: Any, /, *args: Any) -> Any:
    return UNKNOWN if gate.is_shut(generator) else method(generator, *args)


@handles_each(zip, itertools.chain, itertools.zip_longest, itertools.pairwise, itertools.cycle)
def _combined(kind: Any, gate: Gate, /, *iterables: Any, **kwargs: Any) -> Any:
    """`chain` and `zip_longest` cannot be remade, and so a loop over one is unrolled."""
    if kind is not zip and any(is_long(gate, each, most=16) for each in iterables):
        return UNKNOWN
    if kind in (itertools.cycle, itertools.pairwise) and len(iterables) == 1 and not kwargs:
        return Remembering(gate, kind, iterator(gate, iterables[0]))
    return kind(*(iterator(gate, each) for each in iterables), **{k: force(v) for k, v in kwargs.items()})


@handles_each(enumerate, itertools.islice)
def _counted(kind: Any, gate: Gate, iterable: Any, *args: Any, **kwargs: Any) -> Any:
    if kind is not enumerate and is_long(gate, iterable, most=16):
        return UNKNOWN
    return kind(iterator(gate, iterable), *map(force, args), **{k: force(v) for k, v in kwargs.items()})


@handles_each(itertools.product, itertools.combinations, itertools.permutations)
def _pooled(kind: Any, gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    count = len(args) if kind is itertools.product else 1
    if any(is_long(gate, each, most=16) for each in args[:count]):
        return UNKNOWN
    pools = (tuple(as_iterable(gate, each)) for each in args[:count])
    return Pooled(
        gate, functools.partial(kind, *pools, *map(force, args[count:]), **map_leaves(force, kwargs))
    )


@handles_each(map, filter, itertools.starmap)
def _applied(kind: Any, gate: Gate, function: Any, /, *iterables: Any) -> Any:
    if kind is filter:
        function = functools.partial(polyfills.passes, function)
    return kind(Callback(gate, function), *(iterator(gate, each) for each in iterables))


@handles(reversed)
def _reversed(gate: Gate, items: Any, /) -> Any:
    if overrides(type(items), "__reversed__"):
        return call_special(gate, items, "__reversed__")
    if type(items) is View and not gate.is_shut(items):
        items = tuple(items)
    if type(items) is list:
        return Reversed(gate, items)
    if is_proxy(items) or type(peek(items)) in (*SEQUENCES, range, str):
        return iterator(gate, gate.call(operator.getitem, items, slice(None, None, -1)))
    return UNKNOWN


def is_long(gate: Gate, items: Any, most: int = MAX_ITEMS) -> bool:
    """Whether compiled code had better go through it than a trace. This is no guard: both are right."""
    if is_proxy(items):
        return gate.recorder.choose(lambda: bool(items.ndim) and peek(items.shape[0]) > most)
    if gate.is_shut(items) and is_builtin(type(items)) and hasattr(type(items), "__next__"):
        return True
    if type(items) is collections.deque:  # whose length, or numbers, would change from call to call
        return not (
            gate.session.tape or is_window_of_arrays(gate, items) or gate.session.default_device != "cpu"
        )
    if type(peek(items)) is range:
        return gate.recorder.choose(lambda: len(peek(items)) > most)
    return gate.is_longer(items, most)


def _consumer(polyfill: Any) -> Any:
    def handler(gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
        return (
            UNKNOWN if any(is_long(gate, each) for each in args[:2]) else gate.call(polyfill, *args, **kwargs)
        )

    return handler


handles(functools.reduce)(_consumer(polyfills.reduce))
handles(any)(_consumer(polyfills.some))
handles(all)(_consumer(polyfills.every))


@handles(sum)
def _sum(gate: Gate, items: Any, /, start: Any = 0) -> Any:
    if is_long(gate, items) or issubclass(type(peek(start)), str | bytes | bytearray):  # which it refuses
        return UNKNOWN
    rest, numbers, others = iterator(gate, items), [], []
    for item in itertools.chain([start], rest):
        if type(peek(item)) not in (bool, *PYTHON_NUMBERS):
            others = [item]
            break
        numbers.append(item)
    if any(type(peek(each)) in (float, complex) for each in numbers):
        numbers = [compute(_sum_of_numbers, *numbers)]
    so_far = functools.reduce(functools.partial(gate.call, operator.add), numbers + others)
    return gate.call(polyfills.reduce, operator.add, rest, so_far) if others else so_far


def _sum_of_numbers(start: Any, *numbers: Any) -> Any:
    """From Python 3.12, this makes up for rounding errors, as a chain of `+` does not."""
    return sum(numbers, start)


@handles_each(min, max)
def _extreme(function: Any, gate: Gate, /, *args: Any, **kwargs: Any) -> Any:
    if not args or (len(args) == 1 and is_long(gate, args[0])):
        return UNKNOWN
    items = tuple(as_iterable(gate, args[0])) if len(args) == 1 else args
    if not kwargs and not any(map(gate.session.tape.varies, items)):
        items = tuple(
            gate.as_number(each) if is_proxy(each) and each._is_scalar and each.device == "cpu" else each
            for each in items
        )
        if len(items) > 1 and all(type(each) is SymbolicNumber or is_fixed(each) for each in items):
            return compute(function, *items)
    if substitute := not kwargs and gate.session.tape.substitute(function, items):
        return substitute(*items)
    return gate.call(
        polyfills.extreme, operator.lt if function is min else operator.gt, function.__name__, items, **kwargs
    )


@handles(sorted)
def _sorted(gate: Gate, items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    def compare(a: Any, b: Any) -> Any:
        return -gate.call(operator.truth, gate.call(operator.lt, a[0], b[0]))  # a sort asks only for `<`

    if is_long(gate, items):
        return UNKNOWN
    pairs = [(item if key is None else gate.call(key, item), item) for item in as_iterable(gate, items)]
    return [item for _, item in sorted(pairs, key=functools.cmp_to_key(compare), reverse=bool(reverse))]
