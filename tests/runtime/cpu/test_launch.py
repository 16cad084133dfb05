"""The frame, the results, the errors and the lifetime of a launch."""

import gc
import sys
import weakref

import numpy as np
import pytest

import fusedsl
from fusedsl.codegen.cpu.support.entry import runtime_ir
from fusedsl.runtime import disk_cache, kernel_cache
from fusedsl.runtime.cpu import compiler, launch
from fusedsl.runtime.cpu.launch import bind
from fusedsl.runtime.launching import Allocation, CompileCounts
from fusedsl.schedule.cpu.target import CpuTarget


def test_the_frame_holds_addresses_then_scalars_then_sizes(kernel):
    scalars = [
        ("bool", np.True_, 1),
        ("bool", False, 0),
        ("int8", np.int8(-3), -3),
        ("int64", -(2**63), -(2**63)),
        ("uint64", 2**64 - 1, -1),
        ("uint64", np.uint64(2**63), -(2**63)),
        ("int32", np.True_, 1),
        ("float32", np.float32(0.5), np.float64(0.5).view("int64")),
        ("float64", -0.0, -(2**63)),
        ("float64", 3, np.float64(3).view("int64")),
    ]
    dtypes, values, words = zip(*scalars, strict=True)
    slots = len(scalars) + 4
    given = np.arange(9)[::-2]
    (frame,) = kernel([("copy_frame", slots, False)], slots, sizes=[7, -8], scalars=dtypes)(given, *values)
    assert frame.tolist() == [given.ctypes.data, frame.ctypes.data, *words, 7, -8]


def test_results_have_the_layout_asked_for(kernel):
    allocations = [
        Allocation((3, 5), (4, 12), np.dtype("float32")),
        Allocation((), (), np.dtype("complex128"), zeroed=True),
        Allocation((0, 4), (4, 1), np.dtype("bool")),
        Allocation((300, 400), (8, 2400), np.dtype("float64"), zeroed=True),
    ]
    for array, (shape, strides, dtype, zeroed) in zip(
        kernel([], 0, results=allocations)(np.zeros(1)), allocations, strict=True
    ):
        assert (type(array), array.shape, array.dtype) == (np.ndarray, shape, dtype)
        assert array.strides == strides or not array.size
        assert array.flags.f_contiguous and array.flags.owndata and array.flags.writeable
        assert not (zeroed and array.any())


def test_a_phase_with_no_tasks_is_not_called(kernel):
    (result,) = kernel([("add", 0, True), ("add", 0, False)], 1)(np.ones(1, "int64"))
    assert result[0] == 0


def test_bad_arguments_raise(kernel):
    launch = kernel([], 1, scalars=["int32", "float64"])
    with pytest.raises(TypeError, match="wrong number"):
        launch(np.zeros(1), 1)
    with pytest.raises(TypeError):
        launch(np.zeros(1), None, 1.0)
    with pytest.raises(OverflowError):
        launch(np.zeros(1), 1, 10**400)


def test_too_much_memory_raises(kernel):
    with pytest.raises(MemoryError):
        kernel([], 2**57)(np.zeros(1))
    with pytest.raises(MemoryError):
        kernel([], 1, scratch=(2**60, 0))(np.zeros(1))
    with pytest.raises(ValueError, match="too big"):
        kernel([], 2**62)
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_launch_leaks_no_references(kernel):
    dtype, given, number = np.dtype([("field", "int64")]), np.zeros(1), 2**40
    results = [Allocation((length,), (8,), dtype) for length in (1, 100_000)]
    launch = kernel([], 0, scalars=["int64"], results=results)
    before = [sys.getrefcount(thing) for thing in (dtype, given, number)]
    for _ in range(100):
        launch(given, number)
    assert [sys.getrefcount(thing) for thing in (dtype, given, number)] == before
    first, _ = launch(given, number)
    reference = weakref.ref(first)
    del first
    assert reference() is None


def test_code_is_compiled_once_and_lives_as_long_as_its_launch(module_text):
    counts, made = CompileCounts(), []

    def make_ir():
        made.append(True)
        return module_text

    def launch_for(length):
        result = Allocation((length,), (8,), np.dtype("int64"), zeroed=True)
        return bind("lifetime", make_ir, [("add", length, False)], [], (0, 0), 1, [], [result], counts)

    launch = launch_for(3)
    launch_for(4)
    code = weakref.ref(compiler.cached("lifetime", bytes, compiler.load, counts))
    kernel_cache.clear()
    launch_for(5)
    assert (len(made), counts) == (1, CompileCounts(compiles=1, disk_hits=1))
    gc.collect()
    assert launch(np.arange(3))[0].tolist() == [0, 1, 2]
    del launch
    assert code() is None


def test_an_unknown_symbol_raises(module_text):
    code = compiler.load(compiler.compile_ir(module_text, compiler.host_target()))
    with pytest.raises(RuntimeError, match="not found"):
        code.address("missing")


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [
        ("aarch64-unknown-linux-gnu", "generic"),
        ("arm64-apple-darwin", "apple-m1"),
        ("x86_64-pc-windows-msvc", "x86-64"),
        ("powerpc64le-unknown-linux-gnu", "pwr9"),
    ],
)
def test_the_runtime_compiles_for_other_systems(triple, cpu):
    assert compiler.compile_ir(runtime_ir(triple, 8), CpuTarget(triple, cpu, ""))


def test_the_linker_of_other_systems_works_too(run_script, tmp_path):
    run_script(f"""
        from fusedsl.runtime.cpu import compiler
        os.environ["FUSEDSL_CACHE_DIR"] = {str(tmp_path)!r}
        compiler._has_small_code_model = lambda target: False
        values = np.arange(100_000)
        assert (kernel([("add", values.size, True)], values.size)(values)[0] == values).all()
    """)


def test_a_launch_needs_neither_numba_nor_the_generator(run_script):
    run_script("""
        import sys
        kernel([("add", 1, False)], 1)(np.arange(1))
        assert not {"numba", "fusedsl.codegen.cpu.elementary"} & set(sys.modules)
    """)


def test_brief_kernels_of_a_function_with_many_are_drafts_with_the_same_bits(monkeypatch):
    def body(x):
        return np.exp(x * 0.37).sum(1) / np.hypot(x, 3.1).var(1)

    x, settings, results, compile_ir = np.linspace(0, 1, 15).reshape(3, 5), [], [], compiler.compile_ir
    fusedsl.fuse(np.negative)(x)  # the runtime is compiled too
    monkeypatch.setattr(disk_cache, "read", lambda key: None)
    monkeypatch.setattr(
        compiler,
        "compile_ir",
        lambda *args, optimise: settings.append(optimise) or compile_ir(*args, optimise=optimise),
    )
    kernel_cache.clear()
    for many in (0, 6, 0):
        monkeypatch.setattr(launch, "MANY_KERNELS", many)
        results.append(fusedsl.fuse(body)(x).tobytes())
    assert settings == [False, True] and len(set(results)) == 1
    fusedsl.fuse(lambda x: x * 0.37 + 1.9)(np.ones(100_000))
    assert settings[2:] == [True]
