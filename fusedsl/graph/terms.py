"""Writes formulas in primitives with ordinary operators. All operands of one have the same type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.graph.builder import Builder
from fusedsl.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float, is_half, part_of
from fusedsl.graph.facts import Facts
from fusedsl.graph.node import Meaning, Node
from fusedsl.graph.primitives import COMPARISONS
from fusedsl.graph.source import written_as
from fusedsl.graph.symbolic import Expr, Shape, Size, call


def _convert(kind: Any, number: Any, part: int | None) -> Any:
    """A scalar operand as a kernel takes it. NumPy raises here if an integer does not fit."""
    typed = kind(number)
    if part is not None:
        typed = typed.imag if part else typed.real
    return float(typed) if is_half(typed.dtype) else typed


@written_as("{1} < {0} < {2}".format)
def lies_between(number: Any, low: int, high: int) -> bool:
    return bool(low < number < high)


def _guard_conversion(facts: Facts, number: Expr, dtype: DType) -> None:
    """A call in which it raises must take another way, to meet the error at its own line."""
    kind = type(facts.peek(number))
    if dtype.kind in "iu" and kind in (int, float):
        low, high = int(np.iinfo(dtype).min) - 1, int(np.iinfo(dtype).max) + 1
    elif kind is int:
        low, high = -(2**63), 2**63
    else:
        return
    if not facts.holds(lies_between, number, low, high):
        facts.force(call(_error_of, dtype.type, number))


def _error_of(kind: Any, number: Any) -> type | None:
    try:
        with np.errstate(all="ignore"):
            kind(number)
    except (OverflowError, ValueError, TypeError) as error:
        return type(error)
    return None


@functools.cache
def _rounds_once(source: DType, bfloat16: DType) -> bool:
    """Early versions of ml_dtypes go by way of float32, and so round twice."""
    just_past_a_tie = np.array(2**30 + 2**22 + 1, source)
    return bool(float(just_past_a_tie.astype(bfloat16)) > 2**30)


def primitive(op: str) -> Callable[..., Term]:
    return lambda term, *others: term.apply(op, *others)


def _reflected(op: str) -> Callable[[Term, Any], Term]:
    return lambda term, other: term.like(other).apply(op, term)


class Term:
    __slots__ = ("builder", "node")

    def __init__(self, builder: Builder, node: Node) -> None:
        self.builder, self.node = builder, node

    @classmethod
    def number(cls, builder: Builder, number: Any, dtype: DType) -> Term:
        """A constant, or a parameter if the number is symbolic."""
        expr, real, names = builder.unwrap(number), part_of(dtype), builder.graph.names
        parts = []
        if type(expr) is Expr:
            _guard_conversion(builder.facts, expr, dtype)
        for part in (0, 1) if dtype.kind == "c" else (None,):
            value = _convert(dtype.type, builder.facts.peek(expr), part)
            if type(expr) is Expr:
                is_plain = part is None and not is_half(dtype)
                converted = call(dtype.type, expr) if is_plain else call(_convert, dtype.type, expr, part)
                if name := names.get(expr):
                    names[converted] = name
                parts.append(builder.node("scalar", (), (), real, converted))
            else:
                parts.append(builder.node("constant", (), (), real, repr(np.asarray(value).item())))
        return cls(builder, builder.node("complex", parts, (), dtype) if len(parts) > 1 else parts[0])

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def like(self, other: Any) -> Term:
        return other if isinstance(other, Term) else Term.number(self.builder, other, self.dtype)

    def apply(self, op: str, *others: Any, dtype: DType | None = None, attr: Any = None) -> Term:
        nodes = [self.node, *(self.like(other).node for other in others)]
        shape = self.builder.broadcast_shapes(*(node.shape for node in nodes))
        result = BOOL if op in COMPARISONS else self.dtype if dtype is None else dtype
        return Term(self.builder, self.builder.node(op, nodes, shape, result, attr))

    def moved(self, op: str, shape: Shape, attr: Any = None) -> Term:
        """A "view" or a "reshape" of this term."""
        return Term(self.builder, self.builder.node(op, [self.node], shape, self.dtype, attr))

    def stretched(self, shape: Shape) -> Term:
        """Broadcast to `shape`, which it must fit."""
        node, builder = self.node, self.builder
        if node.shape == shape:
            return self
        index_map = builder.broadcast_map(node.shape, shape)
        if index_map is None:
            own, wanted = builder.facts.peek_all(node.shape), builder.facts.peek_all(shape)
            raise ValueError(f"could not broadcast input array from shape {own} into shape {wanted}")
        device = node.device if node.shape or node.device != "cpu" else None  # a host scalar goes by value
        return Term(builder, builder.graph.add("view", (node,), shape, node.dtype, index_map, device))

    def reduced(self, op: str, axes: tuple[int, ...]) -> Term:
        shape = tuple(extent for axis, extent in enumerate(self.node.shape) if axis not in axes)
        dtype = INT64 if op.startswith("arg") else self.dtype
        return Term(self.builder, self.builder.node(op, [self.node], shape, dtype, axes))

    def scattered(self, op: str, bins: Term, count: Size) -> Term:
        """One of SCATTERS, into `count` bins. There must be at least one element."""
        shape = self.builder.broadcast_shapes(bins.node.shape, self.node.shape)
        operands = bins.stretched(shape).node, self.stretched(shape).node
        return Term(self.builder, self.builder.node(op, operands, (count,), self.dtype))

    def meaning(self, op: str, operands: Sequence[Term]) -> Term:
        """This term, differentiated as `op` of the operands."""
        nodes = tuple(operand.node for operand in operands)
        shape = self.builder.broadcast_shapes(self.node.shape, *(node.shape for node in nodes))
        return Term(self.builder, self.builder.graph.alias(self.stretched(shape).node, Meaning(op, nodes)))

    def placed(self, device: str) -> Term:
        node = self.node
        return Term(
            self.builder, self.builder.graph.add("copy", (node,), node.shape, node.dtype, "placed", device)
        )

    def where(self, yes: Any, no: Any) -> Term:
        """`yes` where this term holds, and `no` elsewhere. One of them must be a term."""
        model = yes if isinstance(yes, Term) else no
        yes, no = model.like(yes), model.like(no)
        if model.dtype.kind == "c":
            return self.where(yes.real, no.real).plus_imaginary(self.where(yes.imag, no.imag))
        return self.apply("where", yes, no, dtype=model.dtype)

    def checked(self, failed: Term, error: type[Exception], message: str) -> Term:
        """This term, in a call that raises if `failed` holds anywhere."""
        if self.dtype.kind == "c":
            return self.real.checked(failed, error, message).plus_imaginary(self.imag)
        operation = self.builder.graph.recording
        where = f" ({operation.name} at {operation.location})" if operation else ""
        result = self.apply("checked", failed, attr=(error, message + where))
        self.builder.checks.append(result.node)
        return result

    def cast(self, dtype: DType) -> Term:
        """As `astype` does, in the steps that the cast primitive allows."""
        source = self.dtype
        if source == dtype:
            return self
        if dtype.kind == "c":
            return self.real.cast(part_of(dtype)).plus_imaginary(self.imag.cast(part_of(dtype)))
        if source.kind == "c":
            return self.real.cast(BOOL) | self.imag.cast(BOOL) if dtype == BOOL else self.real.cast(dtype)
        if dtype.name == "bfloat16" and source.itemsize > 2 and _rounds_once(source, dtype):
            return self._rounded_to_odd().cast(dtype)
        direct = FLOAT32 in (source, dtype) or (source == FLOAT64 and dtype == np.float16)
        if (is_half(source) or is_half(dtype)) and not direct:
            return self.cast(FLOAT32).cast(dtype)
        if is_float(source) and dtype == np.uint64:
            top = self >= 2.0**63
            low = top.where(self - 2.0**63, self).cast(INT64).cast(dtype)
            return top.where(low ^ (1 << 63), low)
        if is_float(source) and dtype.kind in "iu" and dtype not in (INT32, INT64):
            return self.cast(INT64 if dtype == np.uint32 else INT32).cast(dtype)
        return self.apply("cast", dtype=dtype)

    def _rounded_to_odd(self) -> Term:
        """As float32, with its last bit set if any was lost, so that rounding it again does no harm."""
        value = self
        if self.dtype.kind in "iu" and self.dtype.itemsize == 8:
            sticky = (self | 0x7FF) ^ 0x7FF | ((self & 0x7FF) + 0x7FF) & 0x800
            value = (abs(self.cast(FLOAT64)) >= 2.0**53).where(sticky, self)
        exact = value.cast(FLOAT64)
        nearest = exact.cast(FLOAT32)
        kept = nearest.cast(FLOAT64)
        truncated = nearest.bits() - (abs(kept) > abs(exact)).cast(INT32)
        return (truncated | kept.differs(exact).cast(INT32)).apply("bitcast", dtype=FLOAT32)

    def _part(self, part: int) -> Term:
        node = self.node
        if node.dtype.kind != "c":
            return self.like(0) if part else self
        if node.op == "complex" and node.args[part].shape == node.shape:
            return Term(self.builder, node.args[part])
        return self.apply("part", dtype=part_of(node.dtype), attr=part)

    @property
    def real(self) -> Term:
        return self._part(0)

    @property
    def imag(self) -> Term:
        return self._part(1)

    def plus_imaginary(self, imag: Any) -> Term:
        return self.apply("complex", imag, dtype=np.result_type(self.dtype, np.complex64))

    def bits(self) -> Term:
        return self.apply("bitcast", dtype=INT32 if self.dtype == FLOAT32 else INT64)

    def reinterpreted(self, dtype: DType) -> Term:
        """The same bits as another real type of this size."""
        if self.dtype == dtype or not (is_float(self.dtype) or is_float(dtype)):
            return self.cast(dtype)
        word = np.dtype("u2" if dtype.itemsize == 2 else f"i{dtype.itemsize}")
        bits = self.apply("bitcast", dtype=word) if is_float(self.dtype) else self.cast(word)
        return bits.apply("bitcast", dtype=dtype) if is_float(dtype) else bits.cast(dtype)

    def is_nan(self) -> Term:
        return self.differs(self)

    def is_infinite(self) -> Term:
        return abs(self).equals(math.inf)

    equals, differs = primitive("equal"), primitive("not_equal")
    __lt__, __le__ = primitive("less"), primitive("less_equal")
    __add__, __sub__ = primitive("add"), primitive("subtract")
    __mul__, __truediv__ = primitive("multiply"), primitive("divide")
    __and__, __or__, __xor__ = primitive("bitwise_and"), primitive("bitwise_or"), primitive("bitwise_xor")
    __gt__, __ge__ = _reflected("less"), _reflected("less_equal")
    __rsub__, __rtruediv__ = _reflected("subtract"), _reflected("divide")
    __neg__, __abs__, __invert__ = primitive("negative"), primitive("absolute"), primitive("invert")
