"""Fit the polynomials of the CPU's elementary functions and of the special ones, and rewrite their modules.

    python tools/fit_coefficients.py

Each polynomial gets the fewest terms that meet its tolerance once its coefficients are rounded.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby
from pathlib import Path

from mpmath import mp, mpf

MODULE = Path(__file__).parents[1] / "fusedsl/codegen/cpu/elementary/coefficients.py"
SPECIAL_MODULE = Path(__file__).parents[1] / "fusedsl/tracing/rules/special_coefficients.py"
PRECISION = {"float32": 24, "float64": 53}
GRID_POINTS = 400
FASTMATH_TOLERANCE = 50

Function = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Fit:
    """P(x) stands for `target` on an interval; `weight` turns its error into the result's relative one."""

    name: str
    formula: str
    target: Function
    weight: Function
    interval: tuple[float, float]
    tolerance: float  # in units of 2**-precision, each of which is at most one ULP
    fastmath_tolerance: float = FASTMATH_TOLERANCE


def odd_series(name: str, function: Function, end: float, tolerance: float) -> Fit:
    def ratio(z: mpf) -> mpf:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    formula = f"{name}(x) = x + x**3 P(x**2)"
    return Fit(name, formula, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), (0, end**2), tolerance)


def expm1_fit(name: str, formula: str, rate: int, tolerance: float, fastmath_tolerance: float) -> Fit:
    return Fit(
        name,
        formula,
        lambda x: (mp.expm1(rate * x) / rate - x) / x**2,
        lambda x: x**2 * rate / mp.expm1(rate * x),
        (-0.3468 / rate, 0.3468 / rate),
        tolerance,
        fastmath_tolerance,
    )


def exp2_fit(name: str, tolerance: float, fastmath_tolerance: float) -> Fit:
    formula = "2**x = 1 + x P(x)"
    return Fit(
        name,
        formula,
        lambda x: (2**x - 1) / x,
        lambda x: x / 2**x,
        (-0.5, 0.5),
        tolerance,
        fastmath_tolerance,
    )


def log_fit(name: str, tolerance: float, fastmath_tolerance: float) -> Fit:
    return Fit(
        name,
        "log(1 + x) = x + x**2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.2929, 0.4143),
        tolerance,
        fastmath_tolerance,
    )


def fits(dtype: str) -> Iterator[Fit]:
    is_single = dtype == "float32"
    # A little over pi / 4, because the quadrant comes from a rounded product.
    octant = 0.792 if is_single else 0.786
    yield Fit(
        "exp",
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-0.3468, 0.3468),
        1.8,
    )
    yield exp2_fit("exp2", 1.8, FASTMATH_TOLERANCE)
    yield expm1_fit("expm1", "expm1(x) = x + x**2 P(x)", 1, 0.5, 20)
    yield expm1_fit("tanh", "expm1(2 x) / 2 = x + x**2 P(x)", 2, 0.5, 20)
    yield log_fit("log", 0.8, 30)
    yield odd_series("sin", mp.sin, octant, 0.5)
    yield Fit(
        "cos",
        "cos(x) = 1 + x**2 P(x**2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, octant**2),
        0.8,
    )
    yield odd_series("tan", mp.tan, octant, 0.5)
    yield odd_series("arcsin", mp.asin, 0.5, 0.4)
    yield odd_series("arctan", mp.atan, 0.5, 0.5)
    yield Fit(
        "erf",
        "erf(x) = x + x P(x**2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        1,
    )
    yield Fit(
        "erf_tail",
        "erfc(1 + x) = 2**P(x)",
        lambda x: mp.log(mp.erfc(1 + x), 2),
        # The floor keeps the far end close enough for erf to round to exactly 1 there.
        lambda x: mp.erfc(1 + x) + mpf(2) ** (8 - PRECISION[dtype]),
        (0, 3 if is_single else 5),
        0.7,
    )
    end = 10.1 if is_single else 27.3
    yield Fit(
        "erfc",
        "erfc(x) exp(x**2) (1 + 2 x) = 1 + P((x - 3) / (x + 3))",
        lambda q: scaled_erfc(3 * (1 + q) / (1 - q)) - 1,
        lambda q: 1 / scaled_erfc(3 * (1 + q) / (1 - q)),
        (-1, (end - 3) / (end + 3)),
        0.6,
    )
    if not is_single:
        yield from power_fits()


def scaled_erfc(x: mpf) -> mpf:
    return mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x)


def power_fits() -> Iterator[Fit]:
    """A power's exponent magnifies the logarithm's error, by up to 104 in float32 and 745 in float64."""
    float32_unit = 2.0**29
    yield log_fit("power32_log", float32_unit / 1000, float32_unit / 10)
    yield exp2_fit("power32_exp2", float32_unit / 10, float32_unit * 2)
    yield expm1_fit("power64_expm1", "expm1(x) = x + x**2 P(x)", 1, 0.1, 20)

    def ratio(z: mpf) -> mpf:
        return mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    yield Fit(
        "power64_log",
        "arctanh(x) = x + x**3 / 3 + x**5 P(x**2)",
        lambda z: (ratio(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / ratio(z),
        (0, 0.1716**2),
        1 / 2000,
        1 / 40,
    )


def inverse_erf_ratio(t: mpf) -> mpf:
    """t erfinv(x) / x, where 1 / t**2 = 6 - log(1 - x**2)."""
    w = 1 / t**2 - 6
    x = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda y: mp.log(mp.erfc(y) * (1 + x)) + w, mp.sqrt(w)) * t / x


def special_fits(dtype: str) -> Iterator[tuple[Fit, bool]]:
    """Each fit, and whether its interval is first moved to about [-1, 1], to keep the terms small."""

    def fit(name: str, formula: str, target: Function, low: float, high: float, share: float = 1) -> Fit:
        """`share` is the most that P counts for in the result."""
        return Fit(name, formula, target, lambda x: share / target(x), (low, high), 1.5, 1.5)

    def of_root(function: Function) -> Function:
        return lambda z: function(mp.sqrt(z))

    def stirling(y: mpf) -> mpf:
        return (mp.loggamma(y) - (y - 0.5) * mp.log(y) + y - mp.log(2 * mp.pi) / 2) * y

    root, logs = mp.findroot(mp.digamma, 1.5), (-0.7, 2.08)
    middle, end = (23, 103) if dtype == "float32" else (37, 745)  # of -log(1 - x**2)
    formula = "erfinv(x) = x P(t) / t, where 1 / t**2 = 6 - log(1 - x**2)"
    yield fit("erfinv", formula, inverse_erf_ratio, (middle + 6) ** -0.5, 6**-0.5), True
    yield fit("erfinv_far", formula, inverse_erf_ratio, (end + 6) ** -0.5, (middle + 6) ** -0.5), True
    yield fit(
        "normal_tail",
        "ndtr(-x) = exp(-x**2 / 2) P(1 / x**2) / x",
        of_root(lambda t: mp.ncdf(-1 / t) * mp.exp(1 / t**2 / 2) / t),
        0, 0.01, 1 / 50,
    ), False  # fmt: skip
    yield fit(
        "gammaln",
        "gammaln(x) = (x - 1) (x - 2) P(log(x))",
        lambda u: mp.loggamma(mp.exp(u)) / mp.expm1(u) / (mp.exp(u) - 2),
        *logs,
    ), True  # fmt: skip
    formula = "gammaln(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x**2) / x"
    yield fit("gammaln_far", formula, of_root(lambda t: stirling(1 / t)), 0, 1 / 64, 1 / 400), False
    yield fit("sinc", "sin(pi x) / pi = x P(x**2)", of_root(mp.sincpi), 0, 0.25), False
    formula = "digamma(x) = (x - its root) P(log(x)) / x"
    yield fit("digamma", formula, lambda u: mp.digamma(mp.exp(u)) / (1 - root / mp.exp(u)), *logs), True
    yield fit(
        "digamma_far",
        "digamma(x) = log(x) - 1 / (2 x) - P(1 / x**2) / x**2",
        of_root(lambda t: (-mp.log(t) - t / 2 - mp.digamma(1 / t)) / t**2),
        0, 1 / 64, 1 / 700,
    ), False  # fmt: skip
    formula = "pi cot(pi x) = (1/4 - x**2) P(x**2) / x"
    yield (
        fit("cotangent", formula, of_root(lambda x: mp.pi * x * mp.cot(mp.pi * x) / (0.25 - x**2)), 0, 0.25),
        False,
    )
    yield (
        fit("i0", "i0(x) = 1 + x**2 P(x**2)", of_root(lambda x: (mp.besseli(0, x) - 1) / x**2), 0, 64),
        False,
    )
    formula = "i0(x) = exp(x) P(1 / x) / sqrt(x)"
    yield fit("i0_far", formula, lambda t: mp.besseli(0, 1 / t) / mp.exp(1 / t) / mp.sqrt(t), 0, 1 / 8), True


Sample = tuple[mpf, mpf, mpf]  # x, the target there, the weight there


def sample(fit: Fit) -> list[Sample]:
    """Chebyshev nodes, which crowd the ends as the error's extremes do, and miss x = 0."""
    low, high = fit.interval
    angles = (mp.pi * (k + mpf(0.5)) / GRID_POINTS for k in range(GRID_POINTS))
    nodes = (low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles)
    return [(x, fit.target(x), abs(fit.weight(x))) for x in nodes]


def errors(coefficients: list[mpf], samples: list[Sample]) -> list[mpf]:
    def value(x: mpf) -> mpf:
        total = mpf(0)
        for coefficient in reversed(coefficients):
            total = total * x + coefficient
        return total

    return [(value(x) - target) * weight for x, target, weight in samples]


def minimax(samples: list[Sample], terms: int) -> list[mpf]:
    """The Remez exchange, on a grid."""
    reference = [(2 * k + 1) * len(samples) // (2 * terms + 3) for k in range(terms + 1)]
    for _ in range(30):
        points = [samples[index] for index in reference]
        rows = [[x**k for k in range(terms)] + [(-1) ** row / w] for row, (x, _, w) in enumerate(points)]
        coefficients = list(mp.lu_solve(rows, [target for _, target, _ in points]))[:terms]
        error = errors(coefficients, samples)
        size = [abs(value) for value in error]
        runs = groupby(range(len(samples)), key=[value > 0 for value in error].__getitem__)
        extremes = [max(run, key=size.__getitem__) for _, run in runs]
        while len(extremes) > terms + 1:
            extremes.pop(0 if size[extremes[0]] < size[extremes[-1]] else -1)
        if extremes == reference:
            break
        reference = extremes
    return coefficients


def rounded(value: mpf, dtype: str) -> float:
    return float(value) if dtype == "float64" else struct.unpack("f", struct.pack("f", value))[0]


def shortest(fit: Fit, dtype: str) -> dict[bool, tuple[list[float], float]]:
    """The coefficients and their error, with and without fastmath."""
    samples = sample(fit)
    found = {}
    for terms in count(2):
        coefficients = [rounded(value, dtype) for value in minimax(samples, terms)]
        error = float(max(map(abs, errors(coefficients, samples))) * 2 ** PRECISION[dtype])
        if error <= fit.fastmath_tolerance:
            found.setdefault(True, (coefficients, error))
        if error <= fit.tolerance:
            return found | {False: (coefficients, error)}
        if terms == 60:
            raise ArithmeticError(f"{fit.name} in {dtype} stays {error:.3g} units off")


def rows_of(numbers: list[float], dtype: str) -> Iterator[str]:
    digits, per_line = (9, 6) if dtype == "float32" else (17, 4)
    for start in range(0, len(numbers), per_line):
        yield " " * 7 + "".join(f" {c:.{digits}g}," for c in numbers[start : start + per_line])


def table(dtype: str) -> Iterator[str]:
    yield f"{dtype.upper()}: dict[tuple[str, bool], tuple[float, ...]] = {{"
    for fit in fits(dtype):
        low, high = fit.interval
        yield f"    # {fit.formula}, with P fitted on [{low:.4g}, {high:.4g}]"
        for fastmath, (coefficients, error) in sorted(shortest(fit, dtype).items()):
            print(f"{dtype} {fit.name} fastmath={fastmath}: {len(coefficients)} terms, error {error:.3g}")
            yield f'    ("{fit.name}", {fastmath}): (  # error {error:.2g}'
            yield from rows_of(coefficients, dtype)
            yield "    ),"
    yield "}"


def moved(fit: Fit, centre: float, scale: float) -> Fit:
    return replace(
        fit,
        target=lambda x: fit.target(x / scale + centre),
        weight=lambda x: fit.weight(x / scale + centre),
        interval=tuple((end - centre) * scale for end in fit.interval),
    )


def special_table(dtype: str) -> Iterator[str]:
    yield f"{dtype.upper()}: dict[str, tuple[float, ...]] = {{"
    for fit, is_moved in special_fits(dtype):
        low, high = fit.interval
        # Few bits in the centre, and a power of two for the scale, so that the move seldom rounds.
        move = (
            [round((low + high) * 32) / 64, 2.0 ** round(mp.log(2 / (high - low), 2))] if is_moved else [0, 1]
        )
        coefficients, error = shortest(moved(fit, *move), dtype)[False]
        print(f"{dtype} {fit.name}: {len(coefficients)} terms, error {error:.3g}")
        yield f"    # {fit.formula}"
        yield f'    "{fit.name}": (  # error {error:.2g} on [{low:.4g}, {high:.4g}]'
        yield from rows_of(move + coefficients, dtype)
        yield "    ),"
    yield "}"


SPECIAL_HEADER = '''"""Polynomials in (x - centre) * scale: the centre, the scale, and then rising terms.

Written by tools/fit_coefficients.py. Errors are relative, in units of 2**-24 or 2**-53.
"""

# fmt: off'''

HEADER = '''"""Polynomials, lowest power first, by name and by whether they are for fastmath.

Written by tools/fit_coefficients.py. Errors are relative, in units of 2**-24 or 2**-53.
"""

# fmt: off'''


def main() -> None:
    mp.dps = 80
    MODULE.write_text("\n".join([HEADER, *table("float32"), "", *table("float64"), ""]))
    last = 'TABLES = {"float32": FLOAT32, "float64": FLOAT64}'
    tables = [*special_table("float32"), "", *special_table("float64"), "", last]
    SPECIAL_MODULE.write_text("\n".join([SPECIAL_HEADER, *tables, ""]))


if __name__ == "__main__":
    main()
