"""Puts the arguments of a NumPy call in the form that rules take: arrays, numbers and own sequences."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusedsl.support.trees import map_leaves
from fusedsl.support.words import BINARY_OPERATORS, COMPARISONS, words
from fusedsl.tracing.bytecode.operations import class_attribute
from fusedsl.tracing.capture.gate import SEQUENCES, Gate
from fusedsl.tracing.capture.iterators import Queued, is_window_of_arrays
from fusedsl.tracing.capture.recipes import compiled_base
from fusedsl.tracing.capture.values import MAX_ITEMS, is_fixed, is_stand_in
from fusedsl.tracing.numbers import compute, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import MUTATORS, rule_for
from fusedsl.tracing.rules.table import STEERED_RULES

CONVERTERS = words("array asarray asanyarray ascontiguousarray asfortranarray")
# To all other functions with rules, a list of numbers is the same as its array. To these it may be a list of
# columns or of choices, or its numbers may have to fit another array's type.
_TAKE_LISTS = words("""
    can_cast choose common_type fill fill_diagonal histogram2d histogramdd insert multi_dot pad piecewise
    place put_along_axis putmask result_type select
""")
_JOINERS = words("concatenate concat stack hstack vstack dstack column_stack")
_MAX_JOINED = 8  # lists that are each converted. NumPy goes through more of them faster than guards would
_NO_ARRAY: Any = object()  # in place of a dtype: a long list must stay one
_ARITHMETIC = [
    *(f"__{form}{name}__" for name in BINARY_OPERATORS for form in ("", "r")),
    *(f"__{name}__" for name in COMPARISONS + words("index int float array array_ufunc array_priority")),
]


def as_operands(gate: Gate, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """If a rule could not take them all, they stay as they are: a callback must get the very lists."""
    if not kwargs and all(type(each) in (float, int) or is_stand_in(each) for each in args):
        return args, kwargs
    if function is np.block or (function in MUTATORS and args and not is_proxy(args[0])):
        return args, kwargs
    dtypes = [dtype := _list_type(function, args, kwargs)] * len(args)
    positional = list(args)
    if function is operator.setitem:
        dtypes = [None, None, args[0].dtype]
    elif function.__name__ in _JOINERS and args:
        positional[0] = gate.opened(args[0], most=_MAX_JOINED)
        dtypes[0] = _NO_ARRAY if gate.is_shut(positional[0]) else None
    converted = (
        tuple(as_operand(gate, *pair) for pair in zip(positional, dtypes, strict=True)),
        {name: x if name == "out" else as_operand(gate, x, dtype) for name, x in kwargs.items()},
    )
    is_data = all(is_stand_in(each) or gate.is_operand(each) for each in gate.leaves(converted))
    return converted if is_data else (args, kwargs)


def _list_type(function: Any, args: Any, kwargs: Any) -> Any:
    """The dtype to which the function converts a list, with a check of each number's range."""
    if isinstance(function, type) and issubclass(function, np.number):
        return function
    if function.__name__ in CONVERTERS:
        return args[1] if args[1:] else kwargs.get("dtype")
    has_rule = rule_for(function) or function in STEERED_RULES
    return None if has_rule and function.__name__ not in _TAKE_LISTS else _NO_ARRAY


def as_operand(gate: Gate, value: Any, dtype: Any = None) -> Any:
    """With own sequences in place of outside ones, or arrays in place of long ones."""
    kind, session, choose = type(value), gate.session, gate.recorder.choose
    if kind is slice:
        return map_leaves(lambda bound: plain_number(gate, bound), value)
    if is_window_of_arrays(gate, value):
        return [as_operand(gate, item, dtype) for item in Queued(gate, value)]
    if kind not in SEQUENCES:
        number = plain_number(gate, value)
        return value if number is value else compute(np.asarray(peek(number)).dtype.type, number)
    if gate.is_shut(value) and (entry := gate.objects.find(value)):
        gate.journal.before_reading_all(entry, values=True)
        if has_numbers := choose(lambda: _holds_many_numbers(gate.objects.real(value))):
            gate.settle([], is_isolated=not session.has_pending_effects)  # a row may have been written
        if not session.tape.holders.are_reached_from([value]):  # a gradient needs each item
            if has_numbers and dtype is not _NO_ARRAY:
                converted = gate.recorder.read(_converted, entry.operand, dtype, is_new=True)
                return array if is_proxy(array := gate.objects.admit(converted, entry.label)) else value
            if has_numbers or choose(lambda: _holds_many_host_arrays(gate.objects.real(value))):
                return value  # NumPy goes through them faster than guards would
        value = gate.opened(value)
    return kind([as_operand(gate, item, dtype) for item in value])


def plain_number(gate: Gate, value: Any) -> Any:
    """The int or float in an instance of a subclass that adds no arithmetic, such as an `IntEnum`."""
    kind = type(value)
    if not issubclass(kind, int | float) or is_fixed(value) or not (entry := gate.objects.find(value)):
        return value
    base = compiled_base(kind)
    is_plain = all(class_attribute(kind, name) is class_attribute(base, name) for name in _ARITHMETIC)
    return gate.read(entry, ".real", base.conjugate) if base in (int, float) and is_plain else value


def _converted(items: Any, dtype: Any) -> Any:
    try:
        return np.array(items, dtype)
    except ValueError:  # it is ragged, and what that means is for the function to say
        return None


def _holds_many_numbers(items: Any) -> bool:
    count = 1
    while type(items) in SEQUENCES and items:
        count, items = count * len(items), items[0]
    return count > MAX_ITEMS and is_number(items)


def _holds_many_host_arrays(items: Any) -> bool:
    return len(items) > MAX_ITEMS and type(items[0]) is np.ndarray
