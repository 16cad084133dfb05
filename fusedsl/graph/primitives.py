"""The operations that a back end implements. The rest of NumPy is composed from these.

Types go by NumPy's names. Half types are only loaded, stored and cast: lowering computes in
float32 and rounds after each step, as NumPy does. Complex numbers are lowered to pairs of reals.
No primitive traps, whatever its operands hold, but for the stated rule on divisors.
"""

from typing import NamedTuple

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = INTEGERS + FLOATS
BITS = ("bool", *INTEGERS)
COMPUTED = ("bool", *NUMBERS)

ITEMSIZE = {"bool": 1} | {name: int(name.lstrip("buintfloa")) // 8 for name in NUMBERS + HALVES}


class Primitive(NamedTuple):
    """An elementwise operation. Operands and result share one of `types`, unless noted below."""

    arity: int
    types: tuple[str, ...]
    cost: int = 1  # rough instructions per element, to weigh recomputing against storing


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


COMPARISONS = ("equal", "not_equal", "less", "less_equal")

# A name that NumPy or scipy.special has means what it means there, special values included.
ELEMENTWISE: dict[str, Primitive] = {
    # Integers wrap at their own width. Floats round once per operation: no contraction.
    **_each("add subtract multiply", Primitive(2, NUMBERS)),
    **_each("negative absolute", Primitive(1, NUMBERS)),
    # A NaN on either side wins; a tie, as between signed zeros, gives the second operand.
    **_each("minimum maximum", Primitive(2, NUMBERS)),
    # The result is bool.
    **dict.fromkeys(COMPARISONS, Primitive(2, NUMBERS)),
    # The first operand is bool.
    "where": Primitive(3, COMPUTED),
    **_each("bitwise_and bitwise_or bitwise_xor", Primitive(2, BITS)),
    "invert": Primitive(1, BITS),
    # The count is below the type's width and not negative.
    **_each("left_shift right_shift", Primitive(2, INTEGERS)),
    # C's / and %. The divisor is never 0 or -1, even in a lane past the end of a loop.
    **_each("quotient modulo", Primitive(2, INTEGERS, 8)),
    # A negative exponent gives any value.
    "integer_power": Primitive(2, INTEGERS, 30),
    "gcd": Primitive(2, UNSIGNED, 60),
    "bitwise_count": Primitive(1, UNSIGNED),
    # Word number args[0] of the Philox4x32-10 stream whose counters have args[1] as their upper half,
    # under the key args[2]. The result is uint32, or for philox64 two such words, the low one first.
    **_each("philox32 philox64", Primitive(3, ("uint64",), 24)),
    "divide": Primitive(2, FLOATS, 4),
    "sqrt": Primitive(1, FLOATS, 4),
    **_each("floor ceil trunc rint", Primitive(1, FLOATS)),
    "copysign": Primitive(2, FLOATS),
    **_each("exp exp2 expm1 log log2 log10 log1p tanh erf", Primitive(1, FLOATS, 16)),
    **_each("sin cos tan arcsin arccos arctan sinh cosh", Primitive(1, FLOATS, 24)),
    **_each("arcsinh arccosh arctanh cbrt erfc", Primitive(1, FLOATS, 32)),
    **_each("power arctan2 hypot fmod nextafter", Primitive(2, FLOATS, 40)),
    # The second operand is int32.
    "ldexp": Primitive(2, FLOATS, 8),
    # To the value's own type. Legal pairs: any of COMPUTED to bool, float32 or float64; any of BITS
    # to an integer; a float to int32 or int64, where NaN and overflow give the least integer;
    # float32 to and from either half type; float64 to float16, rounded once.
    "cast": Primitive(1, COMPUTED + HALVES),
    # The same bits as the value's own type: float32 to and from int32, float64 to and from int64,
    # and a half type to and from uint16.
    "bitcast": Primitive(1, ("uint16", "int32", "int64", *FLOATS, *HALVES)),
}

# Each folds its first operand over the reduced axes, and keeps that operand's type.
REDUCTIONS: dict[str, tuple[str, ...]] = {
    # Float sums are at least as accurate as NumPy's pairwise ones.
    "sum": NUMBERS,
    "prod": NUMBERS,
    # A NaN anywhere wins.
    "min": NUMBERS,
    "max": NUMBERS,
    "any": ("bool",),
    "all": ("bool",),
    # The sum of (x - mean(x))**2. It is NaN if any element is NaN or infinite.
    "squared_deviations": FLOATS,
    # The second operand is each element's position (int32 or int64), and the result, of that type,
    # is the winner's. NaN beats every number, and the least position breaks a tie.
    "argmin": NUMBERS,
    "argmax": NUMBERS,
}

# The elementwise primitive that each plain reduction repeats, and the result for no elements.
FOLDS = {
    "sum": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "any": "bitwise_or",
    "all": "bitwise_and",
}
IDENTITIES = {"sum": 0, "prod": 1, "any": False, "all": True}

# Inclusive running forms of the reductions named, along the one reduced axis, from index 0 up.
SCANS: dict[str, str] = {"cumsum": "sum", "cumprod": "prod", "cummin": "min", "cummax": "max"}

# Each folds its second operand into bins, by the primitive named. The first operand (int32 or int64, of
# the same shape) has each element's bin, which is below their number, or negative to leave it out.
# Sums take int64 and floats, and start from -0.0. Maxima take int32 too, and start from the least value.
SCATTERS: dict[str, str] = {"scatter_sum": "add", "scatter_max": "maximum"}
