"""Numbers that the host works out for each call: sizes, strides and scalar arguments.

Expressions are interned, so two that were built alike are the same object. Integer sums and
products are kept as polynomials, so `(n - 1) + 1` is `n`.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, TypeAlias

from fusedsl.support.keys import Interned, exact_key
from fusedsl.support.locks import fork_safe_lock

Terms: TypeAlias = "dict[tuple[Expr, ...], int]"


class Expr(Interned):
    """`op` is "given" (input number `attr`), "polynomial", or a function to call on `args`.

    The arithmetic operators are for integers. `==` is identity: ask `Facts` about values.
    """

    __slots__ = ("__weakref__", "args", "attr", "op", "serial")

    def __init__(self, op: Any, args: tuple[Any, ...], attr: Any) -> None:
        self.op, self.args, self.attr = op, args, attr
        self.serial = next(_serials)  # larger than any operand's, so sorting by it is topological

    def __add__(self, other: Size) -> Size:
        if type(other) is int and other == 0:
            return self
        terms = _terms(self)
        for factors, weight in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + weight
        return _polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        mine, theirs = _terms(self), _terms(other)
        if len(mine) * len(theirs) > MAX_TERMS or max(map(len, mine)) > MAX_TERMS:
            return _intern(operator.mul, (self, other))
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(mine.items(), theirs.items()):
            factors = tuple(sorted(left + right, key=_serial))
            terms[factors] = terms.get(factors, 0) + a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = _divide_exactly(self, other)
        return call(operator.floordiv, self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Any:
        return 0 if other == 0 else call(operator.floordiv, other, self)

    def __mod__(self, other: Size) -> Any:
        return call(operator.mod, self, other) if _divide_exactly(self, other) is None else 0

    def __rmod__(self, other: Size) -> Any:
        return 0 if other == 0 else call(operator.mod, other, self)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]

MAX_TERMS = 64  # past this, a product stays unexpanded
_serials = itertools.count()
_serial = operator.attrgetter("serial")
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


def _intern(op: Any, args: tuple[Any, ...], attr: Any = None) -> Expr:
    key = op, exact_key(args), attr
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr(op, args, attr)
    return found


def given(slot: int) -> Expr:
    """One of a program's inputs: an array or a number."""
    return _intern("given", (), slot)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which must be pure: at once if no argument is symbolic."""
    return _intern(function, args) if any(type(arg) is Expr for arg in args) else function(*args)


def pack(*items: Any) -> tuple[Any, ...]:
    return items


def item(sequence: Any, position: int) -> Any:
    return call(operator.getitem, sequence, position)


def _terms(size: Size) -> Terms:
    if not isinstance(size, Expr):
        return {(): size}
    return dict(size.attr) if size.op == "polynomial" else {(size,): 1}


def _polynomial(terms: Terms) -> Size:
    kept = sorted(((f, w) for f, w in terms.items() if w), key=lambda term: tuple(map(_serial, term[0])))
    if not kept:
        return 0
    factors, weight = kept[0]
    if len(kept) == 1 and not factors:
        return weight
    if len(kept) == 1 and len(factors) == 1 and weight == 1:
        return factors[0]
    atoms = dict.fromkeys(atom for factors, _ in kept for atom in factors)
    return _intern("polynomial", tuple(atoms), tuple(kept))


def _divide_exactly(dividend: Expr, divisor: Size) -> Size | None:
    if dividend is divisor:
        return 1
    (factors, weight), *more = _terms(divisor).items()
    if more or not weight:
        return None
    terms: Terms = {}
    for own_factors, own_weight in _terms(dividend).items():
        rest = list(own_factors)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        if own_weight % weight:
            return None
        terms[tuple(rest)] = own_weight // weight
    return _polynomial(terms)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def in_order(roots: Iterable[Any], known: Container[Expr] = ()) -> list[Expr]:
    """The expressions that `roots` need, less the known ones, with operands first."""
    found: set[Expr] = set()
    pending = list(roots)
    while pending:
        expr = pending.pop()
        if type(expr) is Expr and expr not in found and expr not in known:
            found.add(expr)
            pending += expr.args
    return sorted(found, key=_serial)


def substituted(number: Any, replace: Callable[[int], Any], made: dict[Expr, Any]) -> Any:
    """`number` with `replace(slot)` for each input. `made` keeps the answers for the next time."""
    if type(number) is not Expr:
        return number
    if number not in made:
        for expr in in_order([number], made):
            if expr.op == "given":
                made[expr] = replace(expr.attr)
            elif expr.op == "polynomial":
                made[expr] = sum(product(made[f] for f in factors) * w for factors, w in expr.attr)
            else:
                made[expr] = call(expr.op, *(made[a] if type(a) is Expr else a for a in expr.args))
    return made[number]


def mark_dependents(roots: Iterable[Any], is_source: Callable[[Expr], bool], marks: dict[Expr, bool]) -> None:
    """Notes for each expression that `roots` need whether it is a source, or follows from one."""
    for expr in in_order(roots, marks):
        marks[expr] = is_source(expr) or any(type(arg) is Expr and marks[arg] for arg in expr.args)
