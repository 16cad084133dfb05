"""Compiles one elementary function into a loop that NumPy arrays can be fed to."""

from functools import cache

import numpy as np
import pytest
from llvmlite import ir

from fusedsl.codegen.cpu.elementary import emit
from fusedsl.graph.primitives import ELEMENTWISE
from fusedsl.runtime.cpu.launch import bind
from fusedsl.runtime.launching import Allocation, CompileCounts

INDEX = ir.IntType(64)
REALS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


@cache
def loop_ir(name, dtype, lanes, fma, fastmath):
    """A kernel with one vector to a task."""
    elements = [REALS[dtype]] * (ELEMENTWISE[name].arity + 1)
    if name == "ldexp":
        elements[1] = ir.IntType(32)
    module, address = ir.Module(), ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [INDEX.as_pointer(), INDEX, INDEX, address, address])
    function = ir.Function(module, signature, "apply")
    frame, first, end, _, _ = function.args
    entry, loop, done = map(function.append_basic_block, ("entry", "loop", "done"))
    builder = ir.IRBuilder(entry)
    buffers = [
        builder.inttoptr(
            builder.load(builder.gep(frame, [INDEX(slot)])), ir.VectorType(element, lanes).as_pointer()
        )
        for slot, element in enumerate(elements)
    ]
    builder.branch(loop)

    builder.position_at_end(loop)
    task = builder.phi(INDEX)
    *sources, target = (builder.gep(buffer, [task]) for buffer in buffers)
    operands = [builder.load(source, align=4) for source in sources]
    builder.store(emit(builder, name, operands, fma=fma, fastmath=fastmath), target, align=4)
    following = builder.add(task, INDEX(1))
    task.add_incoming(first, entry)
    task.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, end), loop, done)
    ir.IRBuilder(done).ret_void()
    return str(module)


def apply(name, *operands, lanes=8, fma=True, fastmath=False):
    count, dtype = len(operands[0]), operands[0].dtype
    tasks = -(-count // lanes)
    padded = [np.pad(operand, (0, tasks * lanes - count), mode="edge") for operand in operands]
    text = loop_ir(name, dtype.name, lanes, fma, fastmath)
    result = Allocation(padded[0].shape, padded[0].strides, dtype)
    launch = bind(
        text, lambda: text, [("apply", tasks, False)], [], (0, 0), len(padded), [], [result], CompileCounts()
    )
    return launch(*padded)[0][:count]


@pytest.fixture(name="apply")
def apply_fixture():
    return apply


@pytest.fixture(name="loop_ir")
def loop_ir_fixture():
    return loop_ir
