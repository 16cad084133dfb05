"""Running totals at one vector of points."""

from __future__ import annotations

from collections.abc import Mapping

from fusedsl.codegen.cpu.accumulators import Accumulator
from fusedsl.codegen.cpu.scope import Scope
from fusedsl.codegen.cpu.vectors import Registers, Vector, literal
from fusedsl.graph.primitives import FLOATS


def scan_point(point: Scope, carries: Mapping[int, Registers]) -> None:
    """Gives the point the value of each scan since the carries began, and advances them."""
    frame, emit, loops = point.frame, point.frame.emit, point.frame.program.loops
    for at, carry in carries.items():
        accumulator = frame.accumulators[at]
        (element,) = point.evaluate(frame.body.values[at].args)
        if loops.across:
            (point.values[at],) = accumulator.fold(carry.get(), (element,))
            carry.set([point.values[at]])
            continue
        if point.mask:
            element = emit.do("where", point.mask, element, *accumulator.open())
        element, last = emit.broadcast(element, point.lanes), [point.lanes - 1]
        if element.dtype in FLOATS and accumulator.combiner.op in ("sum", "prod") and not loops.split:
            point.values[at] = _lane_after_lane(accumulator, carry.get()[0], element)
            carry.set([emit.pick(point.values[at], last)])
            continue
        running = _by_halves(accumulator, element)
        (point.values[at],) = accumulator.fold(carry.get(), (running,))
        carry.set(accumulator.fold(carry.get(), (emit.pick(running, last),)))


def _lane_after_lane(accumulator: Accumulator, carry: Vector, element: Vector) -> Vector:
    """Each rounding is NumPy's."""
    running = []
    for lane in range(element.lanes):
        (carry,) = accumulator.fold((carry,), (accumulator.emit.pick(element, [lane]),))
        running.append(carry)
    return accumulator.emit.join(running)


def _by_halves(accumulator: Accumulator, element: Vector) -> Vector:
    """Sklansky's scan: at every scale, an upper half takes the total of the lower.

    Unlike a scan by shifts, it keeps a float sum of terms that are not negative from ever falling.
    """
    emit, lanes, half = accumulator.emit, range(element.lanes), 1
    while half < element.lanes:
        lower = emit.pick(element, (lane & -2 * half | half - 1 for lane in lanes))
        (joined,) = accumulator.fold((lower,), (element,))
        element = emit.do("where", literal((bool(lane & half) for lane in lanes), "bool"), joined, element)
        half *= 2
    return element
