"""Structured control flow and index arithmetic over llvmlite's builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()


class Index:
    """A 64-bit integer known at run time. Division is for values that are not negative."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _with(self, instruction: str, other: Size) -> Index:
        return Index(self.builder, getattr(self.builder, instruction)(self.value, raw(other)))

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else self._with("add", other)

    def __mul__(self, other: Size) -> Size:
        return 0 if other == 0 else self if other == 1 else self._with("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else self._with("sub", other)

    def __rsub__(self, other: int) -> Size:
        return Index(self.builder, self.builder.sub(raw(other), self.value))

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else self._with("udiv", other)

    def __rfloordiv__(self, other: int) -> Size:
        return Index(self.builder, raw(other)) // self if other else 0

    def __and__(self, other: Size) -> Index:
        return self._with("and_", other)

    def __or__(self, other: Size) -> Index:
        return self._with("or_", other)


Size = Index | int


def raw(size: Size) -> ir.Value:
    return size.value if isinstance(size, Index) else ir.Constant(I64, size)


def call(
    builder: ir.IRBuilder, name: str, result: ir.Type, args: Sequence[ir.Value], *attributes: str
) -> ir.Value:
    """Calls an intrinsic or a library's function, which its first use declares."""
    callee = builder.module.globals.get(name)
    if callee is None:
        callee = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        callee.attributes.update(attributes)
    return builder.call(callee, args)


class Function:
    """A function under construction. Its variables are stack slots, which LLVM turns into registers."""

    def __init__(self, function: ir.Function) -> None:
        self._slots = ir.IRBuilder(function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(function.append_basic_block("start"))
        self._slots.position_before(self._slots.branch(self.builder.block))

    def index(self, value: ir.Value) -> Index:
        return Index(self.builder, value)

    def variable(self, initial: ir.Value) -> ir.Value:
        slot = self._slots.alloca(initial.type)
        self.builder.store(initial, slot)
        return slot

    def array(self, element: ir.Type, count: int) -> ir.Value:
        start = self._slots.alloca(element, count)
        start.type = POINTER  # llvmlite types the address by its element
        return start

    def counter(self, initial: Size) -> Counter:
        return Counter(self, initial)

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        return call(self.builder, name, result, args)

    def compare(self, left: Size, relation: str, right: Size) -> ir.Value:
        return self.builder.icmp_signed(relation, raw(left), raw(right))

    def least(self, left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.index(self.builder.select(self.compare(left, "<", right), raw(left), raw(right)))

    @contextmanager
    def when(self, condition: ir.Value | None) -> Iterator[None]:
        """None always holds."""
        if condition is None:
            yield
            return
        then, after = self.builder.append_basic_block("then"), self.builder.append_basic_block("endif")
        self.builder.cbranch(condition, then, after)
        self.builder.position_at_end(then)
        yield
        self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def exit(self) -> Iterator[Callable[[ir.Value], None]]:
        """Yields a function that jumps to the end of the `with` block if a condition holds."""
        after = self.builder.append_basic_block("exit")

        def leave_if(condition: ir.Value) -> None:
            onward = self.builder.append_basic_block("onward")
            self.builder.cbranch(condition, after, onward)
            self.builder.position_at_end(onward)

        yield leave_if
        self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], ir.Value], name: str) -> Iterator[None]:
        body, after = self.builder.append_basic_block(name), self.builder.append_basic_block(f"{name}.end")
        self.builder.cbranch(condition(), body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition(), body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, first: Size, end: Size, step: Size = 1, name: str = "loop") -> Iterator[Size]:
        if isinstance(first, int) and isinstance(end, int) and end - first == 1:
            yield first
            return
        at = self.counter(first)
        with self.repeat_while(lambda: self.compare(at.get(), "<", end), name):
            current = at.get()
            yield current
            at.set(current + step)

    @contextmanager
    def spans(self, first: Size, end: Size, step: Size | None, name: str) -> Iterator[tuple[Size, Size]]:
        """The range in parts of `step`, or whole for None."""
        if step is None:
            yield first, end
            return
        with self.loop(first, end, step, name) as start:
            yield start, start + 1 if step == 1 else self.least(start + step, end)

    @staticmethod
    def unravel(extents: Sequence[Size], position: Size) -> list[Size]:
        """The indices of a position in a C-ordered grid."""
        indices: list[Size] = []
        for extent in reversed(extents[1:]):
            quotient = position // extent
            indices.insert(0, position - quotient * extent)
            position = quotient
        return [position, *indices]

    @contextmanager
    def walk(
        self, extents: Sequence[Size], first: Size, end: Size, name: str
    ) -> Iterator[tuple[Size, list[Size]]]:
        """Each position from `first` to `end` in a C-ordered grid, with its indices."""
        if len(extents) <= 1:
            with self.loop(first, end, name=name) as position:
                yield position, [position] * len(extents)
            return
        # Divide only when the last index wraps around.
        run = self.counter(first)
        with self.repeat_while(lambda: self.compare(run.get(), "<", end), f"{name}.run"):
            start = run.get()
            *leading, last = self.unravel(extents, start)
            origin = start - last
            stop = self.least(extents[-1], end - origin)
            with self.loop(last, stop, name=name) as index:
                yield origin + index, [*leading, index]
            run.set(origin + stop)


class Counter:
    def __init__(self, function: Function, initial: Size) -> None:
        self._function = function
        self._slot = function.variable(raw(initial))

    def get(self) -> Index:
        return self._function.index(self._function.builder.load(self._slot, typ=I64))

    def set(self, size: Size) -> None:
        self._function.builder.store(raw(size), self._slot)
