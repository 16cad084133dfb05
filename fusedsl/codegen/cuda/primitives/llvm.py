"""Shorthand for writing intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, extending

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32 = ir.FloatType()

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic
# Most numbers in a kernel are literals, so typing them as such first saves a failed attempt.
literal_intrinsic: Callable[[Callable[..., Any]], Any] = extending._intrinsic(
    target="cuda", prefer_literal=True
)


def emitting(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, for `emit(builder, *arguments)`."""

    def lower(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return signature, lower


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an NVVM intrinsic or a libdevice function."""
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def ptx(builder: Any, text: str, constraints: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.asm(prototype, text, constraints, arguments, False)


def ordered_ptx(builder: Any, text: str, constraints: str, result: Any, *arguments: Any) -> Any:
    """PTX that runs as often as it is written, and that no access to memory moves across."""
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.asm(prototype, text, f"{constraints},~{{memory}}".lstrip(","), arguments, True)


def from_sm(version: int, builder: Any, newer: Callable[[], Any], older: Callable[[], Any]) -> Any:
    """One of two spellings. NVVM drops the other, so a kernel's source suits every architecture."""
    query = builder.module.globals.get("fusedsl_arch_query")
    if query is None:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        query = ir.GlobalVariable(builder.module, text.type, "fusedsl_arch_query")
        query.linkage, query.global_constant, query.initializer = "private", True, text
    arch = call(builder, "__nvvm_reflect", I32, query.gep([I32(0), I32(0)]))
    results = []
    with builder.if_else(builder.icmp_signed(">=", arch, I32(10 * version))) as branches:
        for branch, spelling in zip(branches, (newer, older), strict=True):
            with branch:
                results.append((spelling(), builder.block))
    merged = builder.phi(results[0][0].type)
    for value, block in results:
        merged.add_incoming(value, block)
    return merged
