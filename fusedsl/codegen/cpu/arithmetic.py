"""The elementwise primitives on vectors."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from fusedsl.codegen.combiners import type_bounds
from fusedsl.codegen.cpu import elementary, emulated
from fusedsl.codegen.cpu.elementary.random import stream_words
from fusedsl.codegen.cpu.function import Function
from fusedsl.codegen.cpu.vectors import Lanes, Registers, Vector, literal, suffix, vector_type
from fusedsl.graph.primitives import FLOATS, HALVES, ITEMSIZE, SIGNED
from fusedsl.schedule.cpu.target import CpuTarget

_FLOAT_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "fast_divide": "fdiv",
}
_FLOAT_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "copysign": "copysign", "fma": "fma"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "roundeven"}
_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
# For signed types, then for the others.
_INTEGER_INSTRUCTIONS = {
    "add": ("add", "add"),
    "subtract": ("sub", "sub"),
    "multiply": ("mul", "mul"),
    "bitwise_and": ("and_", "and_"),
    "bitwise_or": ("or_", "or_"),
    "bitwise_xor": ("xor", "xor"),
    "left_shift": ("shl", "shl"),
    "right_shift": ("ashr", "lshr"),
    "quotient": ("sdiv", "udiv"),
    "modulo": ("srem", "urem"),
}


class Arithmetic(Lanes):
    """Operands of one lane are broadcast, and Python numbers take the type of the last vector operand."""

    def __init__(self, function: Function, target: CpuTarget, fastmath: bool = False) -> None:
        super().__init__(function)
        self.target, self.fastmath = target, fastmath

    def constant(self, number: bool | int | float, dtype: str) -> Vector:
        if dtype in HALVES:
            with np.errstate(over="ignore"):
                half, single = np.float16(number), np.float32(number)
            number = int(half.view(np.uint16) if dtype == "float16" else single.view(np.uint32) >> 16)
        return literal([float(number) if dtype in FLOATS else number], dtype)

    def do(self, op: str, *operands: Vector | int | float) -> Vector:
        """A primitive whose result type follows from its operands."""
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Vector))
        vectors = [x if isinstance(x, Vector) else self.constant(x, dtype) for x in operands]
        return self.apply(op, "bool" if op in _RELATIONS else dtype, *vectors)

    def cast(self, vector: Vector, dtype: str) -> Vector:
        return self.apply("cast", dtype, vector)

    def bitcast(self, vector: Vector, dtype: str) -> Vector:
        return Vector(self.builder.bitcast(vector.value, vector_type(dtype, vector.lanes)), dtype)

    def apply(self, op: str, dtype: str, *operands: Vector) -> Vector:
        if op == "cast":
            return self._cast(operands[0], dtype)
        if op == "bitcast":
            return self.bitcast(operands[0], dtype)
        if op in ("philox32", "philox64"):
            return stream_words(self, dtype, *operands)
        if op in ("quotient", "modulo") and not _is_literal(operands[1]):
            return (self._divide_as_floats if ITEMSIZE[dtype] <= 4 else self._divide_long)(op, *operands)
        lanes = max(operand.lanes for operand in operands)
        operands = tuple(self.broadcast(operand, lanes) for operand in operands)
        values = [operand.value for operand in operands]
        if op == "where":
            return Vector(self.builder.select(*values), dtype)
        if op in _RELATIONS:
            return Vector(self._compare(op, operands[0].dtype, *values), "bool")
        if op in ("minimum", "maximum"):
            return self._extreme(op, *operands)
        return self._float(op, dtype, operands) if dtype in FLOATS else self._integer(op, dtype, operands)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        first = operands[0]
        name = f"llvm.{name}.{suffix(first.dtype, first.lanes)}"
        return Vector(self.function.call(name, first.value.type, *(x.value for x in operands)), first.dtype)

    def _compare(self, op: str, dtype: str, left: ir.Value, right: ir.Value) -> ir.Value:
        builder = self.builder
        if dtype in FLOATS:
            compare = builder.fcmp_unordered if op == "not_equal" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype in SIGNED else builder.icmp_unsigned
        return compare(_RELATIONS[op], left, right)

    def _extreme(self, op: str, left: Vector, right: Vector) -> Vector:
        left_wins = self.do("less", left, right) if op == "minimum" else self.do("less", right, left)
        result = self.do("where", left_wins, left, right)
        return (
            self.do("where", self.do("not_equal", left, left), left, result)
            if left.dtype in FLOATS
            else result
        )

    def _float(self, op: str, dtype: str, operands: tuple[Vector, ...]) -> Vector:
        values = [operand.value for operand in operands]
        if op in _FLOAT_INSTRUCTIONS:
            flags = ("contract", "arcp") if self.fastmath else ()
            return Vector(getattr(self.builder, _FLOAT_INSTRUCTIONS[op])(*values, flags=flags), dtype)
        if op == "negative":
            return Vector(self.builder.fneg(*values), dtype)
        if op == "fma" and not self.target.fma:
            return self.do("add", self.do("multiply", *operands[:2]), operands[2])
        if op in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[op], *operands)
        if op in _ROUNDINGS:
            if self.target.rounds_floats:
                return self._intrinsic(_ROUNDINGS[op], *operands)
            return emulated.round_to_integer(self, op, *operands)
        result = elementary.emit(self.builder, op, values, fma=self.target.fma, fastmath=self.fastmath)
        return Vector(result, dtype)

    def _integer(self, op: str, dtype: str, operands: tuple[Vector, ...]) -> Vector:
        first = operands[0]
        if op in _INTEGER_INSTRUCTIONS:
            instruction = getattr(self.builder, _INTEGER_INSTRUCTIONS[op][dtype not in SIGNED])
            return Vector(instruction(*(operand.value for operand in operands)), dtype)
        if op == "negative":
            return self.do("subtract", 0, first)
        if op == "absolute":
            return self.do("maximum", first, self.do("negative", first)) if dtype in SIGNED else first
        if op == "invert":
            return self.do("bitwise_xor", first, True if dtype == "bool" else -1)
        if op == "bitwise_count":
            return self._intrinsic("ctpop", first)
        return {"integer_power": self._power, "gcd": self._gcd}[op](*operands)

    def _divide_as_floats(self, op: str, dividend: Vector, divisor: Vector) -> Vector:
        """No CPU here divides integer vectors, and a float with twice the bits gives the exact quotient."""
        real, whole = ("float64", "int64") if ITEMSIZE[dividend.dtype] == 4 else ("float32", "int32")
        exact = Arithmetic(self.function, self.target)
        if divisor.lanes < dividend.lanes:
            # A little over its inverse, so that a whole quotient is never just missed.
            inverse = exact.do("divide", 1 + 4 * float(np.finfo(real).eps), self.cast(divisor, real))
            ratio = exact.do("multiply", self.cast(dividend, real), inverse)
        else:
            ratio = exact.do("divide", self.cast(dividend, real), self.cast(divisor, real))
        whole = "int32" if dividend.dtype == "int32" else whole
        truncated = Vector(self.builder.fptosi(ratio.value, vector_type(whole, ratio.lanes)), whole)
        quotient = self.cast(truncated, dividend.dtype)
        return (
            quotient
            if op == "quotient"
            else self.do("subtract", dividend, self.do("multiply", quotient, divisor))
        )

    def _divide_long(self, op: str, dividend: Vector, divisor: Vector) -> Vector:
        """Most 64-bit integers are small, and the instruction for large ones is very slow."""
        dtype, lanes = dividend.dtype, max(dividend.lanes, divisor.lanes)
        operands = (self.broadcast(dividend, lanes), self.broadcast(divisor, lanes))
        sizes = self.do("bitwise_or", *(self.do("absolute", operand) for operand in operands))
        small = self.every_lane(self.do("less", Vector(sizes.value, "uint64"), 1 << 31))
        result = Registers(self, [self.constant(0, dtype)], lanes)
        with self.function.when(small):
            result.set(
                [self.cast(self._divide_as_floats(op, *(self.cast(x, "int32") for x in operands)), dtype)]
            )
        with self.function.when(self.builder.not_(small)):
            result.set([self._integer(op, dtype, operands)])
        return result.get()[0]

    def _power(self, base: Vector, exponent: Vector) -> Vector:
        state = Registers(self, [self.constant(1, base.dtype), base, exponent], base.lanes)
        with self.function.repeat_while(lambda: self.any_lane(self.do("less", 0, state.get()[2])), "power"):
            result, square, rest = state.get()
            odd = self.do("not_equal", self.do("bitwise_and", rest, 1), 0)
            result = self.do("where", odd, self.do("multiply", result, square), result)
            rest = self.do("right_shift", self.do("maximum", rest, 0), 1)
            state.set([result, self.do("multiply", square, square), rest])
        return state.get()[0]

    def _gcd(self, left: Vector, right: Vector) -> Vector:
        state = Registers(self, [left, right], left.lanes)
        with self.function.repeat_while(lambda: self.any_lane(self.do("less", 0, state.get()[1])), "gcd"):
            larger, smaller = state.get()
            rest = self.do("modulo", larger, self.do("maximum", smaller, 1))
            state.set([self.do("where", self.do("equal", smaller, 0), larger, smaller), rest])
        return state.get()[0]

    def _cast(self, vector: Vector, dtype: str) -> Vector:
        source, builder, result = vector.dtype, self.builder, vector_type(dtype, vector.lanes)
        if source == dtype:
            return vector
        if source in HALVES:
            return self.cast(emulated.widen_half(self, vector), dtype)
        if dtype in HALVES:
            return emulated.narrow_to_half(self, vector, dtype)
        if dtype == "bool":
            return self.do("not_equal", vector, 0)
        if source in FLOATS and dtype not in FLOATS:
            least = type_bounds(dtype)[0]
            fits = self.do("less", self.do("absolute", vector), -float(least))
            return self.do("where", fits, Vector(builder.fptosi(vector.value, result), dtype), least)
        if source in FLOATS:
            convert = builder.fpext if dtype == "float64" else builder.fptrunc
        elif dtype in FLOATS:
            convert = builder.sitofp if source in SIGNED else builder.uitofp
        elif source != "bool" and ITEMSIZE[source] >= ITEMSIZE[dtype]:
            convert = builder.trunc
        else:
            convert = builder.sext if source in SIGNED else builder.zext
        return Vector(convert(vector.value, result), dtype)


def _is_literal(vector: Vector) -> bool:
    return isinstance(vector.value, ir.Constant)
