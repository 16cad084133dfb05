"""From LLVM IR to object code, and from object code to addresses in this process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding as llvm

from fusedsl.runtime.cpu.linker import CompactLibrary, PortableLibrary
from fusedsl.runtime.kernel_cache import compiled, is_loaded
from fusedsl.runtime.launching import CompileCounts
from fusedsl.schedule.cpu.target import CpuTarget
from fusedsl.support.locks import fork_safe_lock

T = TypeVar("T")

# Target machines are shared and not reentrant, and a child must not inherit LLVM in the middle of a compile.
_LOCK = fork_safe_lock()


class LoadedCode:
    """Object code in this process, for as long as something refers to this."""

    def __init__(self, library: CompactLibrary | PortableLibrary) -> None:
        self._library = library
        self._addresses: dict[str, int] = {}

    def address(self, symbol: str) -> int:
        """Where a function or a global variable lies."""
        if symbol not in self._addresses:
            with _LOCK:
                self._addresses[symbol] = self._library.find(symbol)
        return self._addresses[symbol]


@cache
def host_target() -> CpuTarget:
    with _LOCK:
        try:
            features = ",".join(sorted(llvm.get_host_cpu_features().flatten().split(",")))
        except RuntimeError:  # LLVM cannot read them on this system; the CPU's name implies a set.
            features = ""
        # LLVM shuffles bytes with AMD's `insertq`, which was timed at 60 ns on a Zen 3.
        features = features.replace("+sse4a", "-sse4a")
        return CpuTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_ir(text: str, target: CpuTarget, *, optimise: bool = True) -> bytes:
    """Object code for `target`, which need not be the host."""
    with _parsed(text, target, optimise) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: CpuTarget) -> str:
    with _parsed(text, target, optimise=True) as (machine, module):
        return str(machine.emit_assembly(module))


def load(object_code: bytes, imports: Mapping[str, int] | None = None) -> LoadedCode:
    """Link code for the host against `imports` (addresses by name) and the process's own symbols."""
    with _LOCK:
        _register_targets()
        if _has_small_code_model(host_target()):
            return LoadedCode(CompactLibrary(object_code, imports or {}))
        return LoadedCode(
            PortableLibrary(object_code, imports or {}, _new_machine(host_target(), optimise=False))
        )


def cached(key: str, build: Callable[[], bytes], loader: Callable[[bytes], T], counts: CompileCounts) -> T:
    """The host's code that `key` stands for: from memory, from disk, or else newly built."""
    with _LOCK:  # Before the cache's own lock, which is the order in which a fork takes the two.
        return compiled(f"{_toolchain()}\n{key}", build, loader, counts)


def is_at_hand(key: str) -> bool:
    return is_loaded(f"{_toolchain()}\n{key}")


@cache
def _toolchain() -> str:
    return f"LLVM {llvm.llvm_version_info}, {sys.implementation.cache_tag}, {host_target()}"


@contextmanager
def _parsed(text: str, target: CpuTarget, optimise: bool) -> Iterator[tuple[Any, Any]]:
    # A context of its own, so that a module's types and constants go when it does.
    with _LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _shared_machine(target, optimise)
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        _run_passes(module, machine, optimise)
        yield machine, module


def _run_passes(module: Any, machine: Any, optimise: bool) -> None:
    # Kernels arrive vectorised and unrolled as their schedule says.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    with llvm.create_pass_builder(machine, tuning) as builder:
        passes = builder.getModulePassManager() if optimise else _draft_passes()
        passes.run(module, builder)
        # Its own close() frees nothing, which would leak 70 KB for each kernel.
        llvm.NewPassManager._dispose(passes)
        passes.detach()


def _draft_passes() -> Any:
    """They save the rest of the compiler about as much time as they take."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _has_small_code_model(target: CpuTarget) -> bool:
    """Under the JIT's default, large, model each use of a constant costs one more instruction."""
    return target.triple.startswith("x86_64") and "linux" in target.triple


def _new_machine(target: CpuTarget, optimise: bool) -> Any:
    _register_targets()
    model = {"reloc": "pic", "codemodel": "small"} if _has_small_code_model(target) else {"jit": True}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2 if optimise else 0, **model
    )


_shared_machine = cache(_new_machine)


@cache
def _register_targets() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
