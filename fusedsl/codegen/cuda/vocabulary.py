"""The names that `primitives` and `simulator` both define. Reading them needs no compiler."""

from fusedsl.graph.primitives import NUMBERS

TYPES = NUMBERS

_SAME_IN_C = (
    "sqrt floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc cbrt"
)

# For each name, the C function behind it and its number of operands.
LIBDEVICE: dict[str, tuple[str, int]] = {
    **{name: (name, 1) for name in _SAME_IN_C.split()},
    **{f"arc{name}": (f"a{name}", 1) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: (name, 2) for name in ("copysign", "hypot", "fmod", "nextafter", "ldexp")},
    "power": ("pow", 2),
    "arctan2": ("atan2", 2),
    "fma": ("fma", 3),
    # For float32 under `fastmath` only.
    "fast_exp": ("fast_exp", 1),
    "fast_log": ("fast_log", 1),
    "fast_divide": ("fast_fdivide", 2),
}

ARITHMETIC = (
    *("where", "minimum", "maximum", "least", "greatest", "absolute"),
    *("quotient", "modulo", "divide_index", "gcd", "integer_power", "bitwise_count", "bitcast"),
    *("from_float16", "to_float16", "from_bfloat16", "to_bfloat16"),
)
MEMORY = (
    "registers",
    "shared_memory",
    "advance",
    "load",
    "load_if",
    "load_vector",
    "read_vector",
    "store_vector",
)
THREADS = ("thread_index", "block_index", "block_count", "barrier", "shuffle", "shuffle_xor", "shuffle_up")

NAMES = frozenset(("inf", "nan", "unrolled", *TYPES, *LIBDEVICE, *ARITHMETIC, *MEMORY, *THREADS))
