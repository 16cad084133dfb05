"""The results that must be exact: special values, identities that code relies on, and ranges."""

import numpy as np
import pytest
from scipy import special

from fusedsl.codegen.cpu.elementary import FUNCTIONS
from fusedsl.graph.primitives import ELEMENTWISE, FLOATS
from fusedsl.runtime.cpu.compiler import assembly
from fusedsl.schedule.cpu.target import CpuTarget

each_dtype = pytest.mark.parametrize("dtype", FLOATS)
with_and_without_fma = pytest.mark.parametrize("fma", [True, False])


def edge_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 1e-20, 0.5, 1 - info.epsneg, 1, 1 + info.eps]
    sizes += [1.5, 2, 3, 89, 104, 710, 746, 2.0**info.nmant + 1, 1e30, info.max / 1.5, info.max, np.inf]
    return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)


def edge_operands(name, dtype):
    values = edge_values(dtype)
    if ELEMENTWISE[name].arity == 1:
        return [values]
    exponents = np.array([0, 1, -1, 127, -150, 1023, -1075, 2000, 2**31 - 1, -(2**31)], "int32")
    return [grid.ravel() for grid in np.meshgrid(values, exponents if name == "ldexp" else values)]


@np.errstate(all="ignore")
def expected(name, operands):
    if name in ("nextafter", "ldexp"):
        return getattr(np, name)(*operands)
    function = getattr(special if name.startswith("erf") else np, name)
    return function(*(operand.astype("float64") for operand in operands)).astype(operands[0].dtype)


def test_every_costly_primitive_is_covered():
    costly = {name for name, (_, types, cost) in ELEMENTWISE.items() if types == FLOATS and cost >= 16}
    assert costly | {"ldexp"} == FUNCTIONS


@each_dtype
@pytest.mark.parametrize("options", [{}, {"fma": False}, {"fastmath": True}], ids=str)
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_edges_match_numpy(apply, name, dtype, options):
    operands = edge_operands(name, dtype)
    actual, desired = apply(name, *operands, **options), expected(name, operands)
    info = np.finfo(dtype)
    ulps = 0 if name in ("fmod", "nextafter", "ldexp") else 64 if options.get("fastmath") else 4
    np.testing.assert_allclose(
        actual, desired, rtol=ulps * info.eps, atol=min(ulps, 1) * info.smallest_subnormal
    )
    numbers = ~np.isnan(desired)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(desired[numbers]))


@pytest.mark.parametrize("name", ["exp", "log", "sin", "power", "erfc"])
@pytest.mark.parametrize("lanes", [1, 2, 32])
def test_a_result_depends_on_neither_its_neighbours_nor_the_lane_count(apply, name, lanes):
    rng = np.random.default_rng(0)
    values = np.concatenate([edge_values("float32"), rng.uniform(0, 9, 400).astype("float32")])
    operands = [rng.permutation(values) for _ in range(ELEMENTWISE[name].arity)]
    np.testing.assert_array_equal(apply(name, *operands, lanes=lanes), apply(name, *operands))


@each_dtype
@with_and_without_fma
def test_landmarks_are_exact(apply, dtype, fma):
    landmarks = [
        ("exp", [0, 1e-20, -np.inf], [1, 1, 0]),
        ("expm1", [-50, 1e-30], [-1, 1e-30]),
        ("cosh", [0], [1]),
        ("tanh", [20, -np.inf, 1e-30], [1, -1, 1e-30]),
        ("erf", [6, -np.inf], [1, -1]),
        ("log", [1], [0]),
        ("sin", [np.pi / 2, 1e-30], [1, 1e-30]),
        ("cos", [0, np.pi, 2 * np.pi], [1, -1, 1]),
        ("arcsin", [1, -1], [np.pi / 2, -np.pi / 2]),
        ("arccos", [1, 0, -1], [0, np.pi / 2, np.pi]),
        ("arctan", [1, np.inf], [np.pi / 4, np.pi / 2]),
    ]
    for name, arguments, results in landmarks:
        actual = apply(name, np.array(arguments, dtype), fma=fma)
        np.testing.assert_array_equal(actual, np.array(results, dtype), err_msg=name)


@each_dtype
@with_and_without_fma
def test_whole_powers_and_their_logarithms_are_exact(apply, dtype, fma):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(np.ones((), dtype), twos)
    np.testing.assert_array_equal(apply("exp2", twos.astype(dtype), fma=fma), powers)
    np.testing.assert_array_equal(apply("log2", powers, fma=fma), twos)
    np.testing.assert_array_equal(
        apply("power", np.full_like(powers, 2), twos.astype(dtype), fma=fma), powers
    )

    tens = np.arange(-30, 31)
    powers = np.array([f"1e{ten}" for ten in tens]).astype(dtype)
    np.testing.assert_array_equal(apply("log10", powers, fma=fma), tens)

    cases = [(b, e, b**e) for b in range(-300, 300) for e in range(53) if abs(b**e) <= 2 ** (info.nmant + 1)]
    base, exponent, power = np.array(cases, dtype).T
    np.testing.assert_array_equal(apply("power", base, exponent, fma=fma), power)
    roots = np.arange(-255, 256, dtype=dtype)
    np.testing.assert_array_equal(apply("power", roots**2, np.full_like(roots, 0.5), fma=fma), abs(roots))
    np.testing.assert_array_equal(apply("cbrt", roots * roots * roots, fma=fma), roots)


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(apply, name, dtype):
    assert abs(apply(name, np.linspace(-25, 25, 500_001, dtype=dtype))).max() <= 1


@each_dtype
def test_fmod_is_exact(apply, dtype):
    rng = np.random.default_rng(0)
    modulus = rng.standard_normal(50_000).astype(dtype)
    multiple = np.rint(np.exp(rng.uniform(-1, 40, modulus.size))).astype(dtype) * modulus
    for x in (multiple, np.nextafter(multiple, 0), rng.permutation(multiple)):
        np.testing.assert_array_equal(apply("fmod", x, modulus), np.fmod(x, modulus))


@pytest.mark.parametrize(
    ("target", "fma", "register"),
    [
        (CpuTarget("x86_64-unknown-linux-gnu", "skylake-avx512", ""), True, "zmm"),
        (CpuTarget("x86_64-pc-windows-msvc", "haswell", ""), True, "ymm"),
        (CpuTarget("x86_64-unknown-linux-gnu", "x86-64", ""), False, "xmm"),
        (CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", ""), True, ".4s"),
    ],
    ids=["avx512", "avx2", "sse2", "neon"],
)
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "arcsin"])
def test_other_targets_get_vector_code_with_no_calls(loop_ir, name, target, fma, register):
    text = assembly(loop_ir(name, "float32", 16, fma, False), target)
    assert register in text
    assert not {"call", "callq", "bl"} & set(text.split())
