"""Compiles kernels with NVIDIA's tools, which need no GPU, and reads what they make."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cuda_cases import CASES
from support.nests import NestBuilder

from fusedsl.codegen.cuda import launches
from fusedsl.runtime.cuda import compiler
from fusedsl.schedule.cuda import choose
from fusedsl.schedule.cuda.device import nominal_device
from fusedsl.schedule.cuda.schedules import RowSchedule

pytest.importorskip("cuda.core")


def only_launch(builder, arch="sm_90", schedule=None):
    device = nominal_device(arch)
    (launch,) = launches(builder.nest(), schedule or choose(builder.nest(), device), device).launches
    return launch


@pytest.fixture
def disassemble(tmp_path):
    from_pip = (tool for folder in sys.path for tool in Path(folder).glob("nvidia/*/bin/nvdisasm"))
    tool = next(from_pip, None) or shutil.which("nvdisasm")
    if tool is None:
        pytest.skip("needs nvdisasm")

    def opcodes(launch, fastmath=False):
        cubin = tmp_path / "kernel.cubin"
        cubin.write_bytes(compiler.unpack(compiler.build(launch, "sm_90", fastmath))[1])
        text = subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=True).stdout
        return re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)", text)

    return opcodes


def bfloat16_peaks():
    """Has both of the operations that are spelled differently before sm_80."""
    b = NestBuilder((4, 512), (1,))
    x = b.cast(b.load(b.random("bfloat16")), "float32")
    b.store(b.cast(b.op("subtract", x, b.op("max", x)), "bfloat16"))
    return b


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_kernels_compile_with_no_stack(arch):
    for builder in (bfloat16_peaks(), CASES["softmax of halves"](), CASES["transpose of doubles"]()):
        report, _ = compiler.unpack(compiler.build(only_launch(builder, arch), arch, False))
        assert (report.stack_bytes, report.spill_bytes) == (0, 0)


@pytest.mark.parametrize(("arch", "newer"), [("sm_75", False), ("sm_80", True)])
def test_one_source_gets_each_architectures_spelling(arch, newer):
    ptx = compiler.ptx(only_launch(bfloat16_peaks()), arch, False)
    assert ("max.NaN.f32" in ptx, "cvt.rn.bf16.f32" in ptx) == (newer, newer)
    assert "ld.global.nc.v4" in ptx
    assert ".f64" not in ptx


def products(fastmath):
    """Shapes that the assembler fuses if it may: a * b - c, and a product used in a later pass."""
    b = NestBuilder((4, 4096), (1,), fastmath=fastmath)
    x, y = b.load(b.random()), b.load(b.random())
    product = b.op("multiply", x, y)
    b.store(b.op("subtract", product, b.op("max", b.op("subtract", product, y))))
    b.store(b.op("sum", b.op("multiply", x, x)), "row")
    return b


def test_the_users_arithmetic_is_fused_only_under_fastmath(disassemble):
    streamed = RowSchedule(128, 128, 4, 2)
    assert "FFMA" not in disassemble(only_launch(products(False), schedule=streamed))
    assert "FFMA" in disassemble(only_launch(products(True), schedule=streamed), fastmath=True)


def test_a_tiles_loads_are_all_issued_before_the_first_use(disassemble):
    b = NestBuilder((1, 5000), (1,))
    b.store(b.op("sum", b.load(b.random())), "row")
    opcodes = disassemble(only_launch(b, schedule=RowSchedule(128, 128, 4, 4)))
    before_first_add = opcodes[: opcodes.index("FADD")]
    assert sum(opcode.startswith("LDG.E.128") for opcode in before_first_add) == 4


def test_a_buffer_updated_in_place_is_not_read_through_the_read_only_cache():
    ptx = compiler.ptx(only_launch(CASES["in place, with flags"]()), "sm_90", False)
    assert "ld.global.v2" in ptx
    assert "ld.global.nc.v" not in ptx
