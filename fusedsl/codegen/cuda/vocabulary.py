"""The names that `primitives` and `simulator` both define. Reading them needs no compiler."""

from fusedsl.graph.primitives import HALVES, NUMBERS

TYPES = NUMBERS

_SAME_IN_C = """
    sqrt floor ceil trunc rint exp exp2 exp10 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh erf erfc cbrt
"""

# For each name, the C function behind it and its number of operands.
LIBDEVICE: dict[str, tuple[str, int]] = {
    **{name: (name, 1) for name in _SAME_IN_C.split()},
    **{f"arc{name}": (f"a{name}", 1) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: (name, 2) for name in ("copysign", "hypot", "fmod", "nextafter", "ldexp")},
    "power": ("pow", 2),
    "arctan2": ("atan2", 2),
    "fma": ("fma", 3),
    # For float32 only, and for the user's operations only under `fastmath`.
    "fast_exp": ("fast_exp", 1),
    "fast_log": ("fast_log", 1),
    "fast_divide": ("fast_fdivide", 2),
}

HALF_OPS = {"add": "add", "subtract": "sub", "multiply": "mul"}  # with their names in PTX
ARITHMETIC = (
    *("where", "minimum", "maximum", "least", "greatest", "absolute"),
    *("quotient", "modulo", "divide_index", "gcd", "integer_power", "bitwise_count", "bitcast"),
)
HALF_PRECISION = (
    *("from_float16", "to_float16", "from_bfloat16", "to_bfloat16", "divide_float16"),
    *(f"{op}_{half}" for op in HALF_OPS for half in HALVES),
)
MEMORY = (
    "registers",
    "shared_memory",
    "advance",
    "load",
    "load_if",
    "load_vector",
    "load_vector_if",
    "read_vector",
    "store_vector",
)
ATOMICS = ("scatter_sum", "scatter_sum_in_halves", "scatter_max")
RANDOM = ("philox32", "philox64")
THREADS = ("thread_index", "block_index", "block_count", "barrier", "shuffle", "shuffle_xor", "shuffle_up")
BLOCKS = (
    *("cluster_started", "cluster_wait", "cluster_barrier", "in_block"),
    *("arrives_last", "take_ticket", "publish", "wait_for"),
)

NAMES = frozenset(
    ("inf", "nan", "unrolled", *TYPES, *LIBDEVICE, *ARITHMETIC, *HALF_PRECISION, *MEMORY, *THREADS, *BLOCKS)
).union(RANDOM, ATOMICS)
