"""Draws cases. Each statement runs under NumPy as it is drawn, so the next one sees real shapes."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import scipy.special
from fuzz.cases import ALIASES, FILLS, LAYOUTS, NAMES, Argument, Call, Case, Statement, arguments_of
from fuzz.oracle import ERRORS, quietly
from fuzz.tolerances import FAMILIES, is_inexact
from hypothesis import assume
from hypothesis import strategies as st
from tracing.rules.samples import ALL_TYPES

from fusedsl.tracing.rules import special, ufuncs

DTYPES = ["float32"] * 6 + ["float64", "int32", "int64"] * 2 + [dtype.name for dtype in ALL_TYPES]
SMALL = (4, 2, 3, 1, 6, 5, 8, 12, 1, 2, 3, 4, 6, 9, 0)
# Around the widths of vectors, unrolled vectors, warps and blocks, and where work is split.
EDGES = tuple(edge + step for edge in (16, 32, 64, 128, 256, 512, 1024, 4096) for step in (0, 1, -1))
LONG = (20_000, 33_001, 70_001)
NUMBERS = ("0.5", "-1.5", "3.0", "0.0", "-0.0", "1e30", "nan", "inf")
MAX_RANK = 5

_ELEMENTARY = r"exp|log(?!ic)|sin|cos|tan|arc|erf|hypot|cbrt|deg|rad|xlog"
_UFUNC_FAMILIES = {
    "logaddexp|logit|xlog": "cancelling",
    "power": "power",
    "ndtr|erfinv|gammaln|psi|i0|entr": "special",
    f"^({_ELEMENTARY})": "near",
    "^f?(max|min)": "zeros",
    "multiply|^divide|square|reciprocal|absolute|sqrt|^sign$": "near if complex",
}


def _ufunc_lines():
    names = {*ufuncs.NAMES, *special.UFUNCS} - {"copysign", "signbit"}  # a NaN's sign is not fixed
    for name in sorted(names):
        home, prefix = (scipy.special, "special") if name in special.UFUNCS else (np, "np")
        if type(ufunc := getattr(home, name, None)) is np.ufunc:
            family = next((each for names, each in _UFUNC_FAMILIES.items() if re.search(names, name)), None)
            operands = ", ".join(["{a}", "{b}"][: ufunc.nin])
            yield family, f"{prefix}.{name}({operands})" + "[{bit}]" * (ufunc.nout > 1)


def _groups():
    groups, weighted = {}, []
    for line in Path(__file__).with_name("statements.txt").read_text().splitlines():
        if heading := re.fullmatch(r"\[(\w+) (\d+)\]", line):
            lines = groups[heading[1]] = []
            weighted += [heading[1]] * int(heading[2])
        elif line and not line.startswith("#"):
            lines.append(re.fullmatch(r"(?:(\w+): )?(.*)", line).groups())
    groups["ufuncs"] += _ufunc_lines()
    return groups, weighted


GROUPS, WEIGHTED_GROUPS = _groups()


class Blanks(dict):
    """Fills a template's braces, each name once. All else is chosen to suit the first array."""

    def __init__(self, pick, arrays, max_size):
        self.pick, self.arrays, self.max_size, self.operands = pick, arrays, max_size, []
        names = list(arrays)[::-1]
        self.name = pick(names[:1] * len(names) + names)
        self.first = arrays[self.name]
        self.rank, self.shape = self.first.ndim, self.first.shape

    def __missing__(self, blank):
        self[blank] = self._fill(blank.rstrip("2"))
        return self[blank]

    def _fill(self, blank):
        pick, rank = self.pick, self.rank
        choices = {
            "flag": (True, False),
            "bit": (0, 1),
            "shift": (1, 0, -1, 2, -3),
            "digits": (0, 1, -1),
            "exponent": ("{2}", "{3}", "{n}", "{r}", "{-1}", "{1.5}"),
            "number": ("n", "r", "k", "3", "0.1"),
            "scalar": ("n", "1", "True", "r" if is_inexact(self.first.dtype) else "3"),
            "order": ("'C'", "'F'"),
            "side": ("'left'", "'right'"),
            "padding": ("'constant'", "'edge'", "'reflect'", "'symmetric'", "'wrap'"),
            "convolution": ("'same'", "'valid'", "'full'"),
            "taking": ("'raise'", "'wrap'", "'clip'"),
            "wider": ("{np.float64}", "{np.complex128}"),
            "split": ("-1", "-1, 2", "3, -1", "-1, n", "2, -1, 2", f"len({self.name}), n, -1"),
            "axis": range(-1, max(rank - 1, 0)) or [0],
        }
        return str(pick(choices[blank])) if blank in choices else getattr(self, f"_{blank}")()

    def _operand(self, name):
        self.operands.append(name)
        return f"{{{name}}}"

    def _fitting(self, others=(), test=lambda _: True):
        """The name of an array that broadcasts with those so far, or one of `others`."""

        def fits(array):
            pairs = list(itertools.zip_longest(array.shape[::-1], self.shape[::-1], fillvalue=1))
            return all(a == b or 1 in (a, b) for a, b in pairs) and _room(map(max, pairs)) <= self.max_size

        names = [
            name for name, each in self.arrays.items() if name != self.name and fits(each) and test(each)
        ]
        name = self.pick([*names[::-1] * 6, *[self.name] * 2, *others])
        self.shape = np.broadcast_shapes(self.shape, np.shape(self.arrays.get(name)))
        return name

    def _a(self):
        return self._operand(self.name)

    def _b(self):
        return self._operand(self._fitting(["n", "r", "k", "2"]))

    _c, _out = _b, _a

    def _any(self):
        return self._operand(self.pick(list(self.arrays)))

    def _value(self):
        return self._operand(self._fitting(test=lambda each: _is_defined(each.dtype, self.first.dtype)))

    def _mask(self):
        other = self._fitting(["0", "0"])
        return f"({self.name} > {'n' if other == self.name else other})"

    def _rows(self):
        return f"({self.name} > 0).any(tuple(range(1, {self.rank})))"

    def _lines(self):
        """A mask along one axis."""
        others = tuple(axis for axis in range(self.rank) if axis != int(self["axis"]) % self.rank)
        return f"({self.name} > n).any({others})"

    def _index(self):
        # Without the remainder, some are out of bounds.
        name, limit = (
            self.pick(list(self.arrays)),
            self.pick([f" % {self.name}.shape[{self['axis']}]"] * 5 + [""]),
        )
        return f"(np.cumsum({name} > 0)[:{self.pick([3, 40])}] * 5{limit} - 1)"

    def _dtype(self):
        return repr(self.pick(DTYPES))

    def _castable(self):
        return repr(self.pick([each for each in DTYPES if _is_defined(self.first.dtype, np.dtype(each))]))

    def _axes(self):
        some = tuple(axis for axis in range(self.rank) if self.pick([True, False]))
        return self.pick([self["axis"], self["axis"], str(some), "None"])

    def _axis_or_none(self):
        return self.pick([self["axis"], self["axis"], "None"])

    def _cut_axis(self):
        return ":, " * (int(self["axis"]) % max(self.rank, 1))

    def _permutation(self):
        left = list(range(self.rank))
        return str([left.pop(self.pick(range(len(left)))) for _ in range(self.rank)])

    def _key(self):
        slices = (
            ":",
            ":",
            "1:",
            ":-1",
            "::-1",
            "::2",
            "1::3",
            "n:",
            ":n",
            "1:-1",
            "-2::-2",
            "0",
            "-1",
            "n",
            ":1",
        )
        items = [self.pick(slices) for _ in range(self.rank)]
        if self.pick([False, False, False, True]):
            items.insert(self.pick(range(len(items) + 1)), "None")
        return ", ".join([*items, "..."][: self.pick([None, None, max(len(items), 1)])])


def _room(shape):
    """An empty array counts by its other axes: a later statement, or another call, may fill them."""
    return math.prod(max(extent, 1) for extent in shape)


def _is_defined(source, target):
    """A float that no integer holds is cast as the processor likes."""
    return not is_inexact(source) or target.kind not in "iu"


def _statement(pick, scope, arrays, max_size):
    """It has run on `scope`. None if it is of no use."""
    group = pick(WEIGHTED_GROUPS)
    family, template = pick(GROUPS[group])
    blanks = Blanks(pick, arrays, max_size)
    statement = Statement(None if group == "writes" else f"v{len(scope)}", template.format_map(blanks))
    operands = [np.asarray(eval(name, scope)) for name in blanks.operands]
    is_complex = any(each.dtype.kind == "c" for each in operands)
    if (family == "real" and is_complex) or _may_be_huge(template, arrays.values(), max_size):
        return None
    exec(statement.line, scope)
    if statement.target is None:
        return statement
    result = scope[statement.target]
    if _room(result.shape) > max_size or result.ndim > MAX_RANK or result.dtype not in ALL_TYPES:
        return None
    arrays[statement.target] = result
    if not is_inexact(result.dtype):
        return statement
    if family == "zeros":
        return statement._replace(code=f"({statement.code}) + np.zeros((), {result.dtype.name!r})")
    family = "near" if family == "near if complex" and is_complex else family
    return statement._replace(family=family if family in FAMILIES else None)


def _may_be_huge(template, arrays, max_size):
    """In another call, a small slice of an array may be all of it."""
    is_quadratic = re.search(r"outer|kron|matmul|inner|diag|eye|identity|tri[lu(]|@|dot\(|mode=", template)
    return is_quadratic and max((_room(np.shape(each)) for each in arrays), default=1) ** 2 > 16 * max_size


def _extents(pick, rank, max_size):
    extents = [pick(pick([SMALL, SMALL, EDGES[:12], EDGES, EDGES + LONG * 3])) for _ in range(rank)]
    while _room(extents) > max_size:
        extents[extents.index(sorted(extents)[-2 if rank > 1 and sorted(extents)[-2] > 3 else -1])] //= 5
    return tuple(extents)


def _layouts(pick):
    return tuple(pick(("C",) * 8 + LAYOUTS + ALIASES * 2 * bool(at)) for at in range(3))


def _other_call(pick, call, max_size):
    """Most often one thing changes, which is when a missing guard shows. No extent grows by much."""
    extents, at = list(call.extents), pick(range(len(call.extents)))
    extents[at] = pick([extents[at] * 2, extents[at] + 1, 1, min(extents), min(extents[at], 2)])
    drawn = _extents(pick, len(extents), max_size)
    change = pick(
        [
            {"extents": tuple(extents)},
            {"n": pick([3, 1, 0, -1, 4]), "r": pick(NUMBERS)},
            {"layouts": _layouts(pick)},
            {
                "extents": tuple(min(a, b + 2) for a, b in zip(drawn, call.extents, strict=True)),
                "n": pick([2, 3]),
            },
        ]
    )
    return call._replace(**change, fill=pick(FILLS), seed=call.seed + 1)


def _stays_small(arguments, statements, call, max_size):
    """The statements were drawn to suit one call. In another, an axis that was 0 or 1 may be long."""
    scope = NAMES | arguments_of(arguments, call)[0]
    for statement in statements:
        operands = [scope[name] for name in re.findall(r"\b(?:[xyz]|v\d+)\b", statement.code)]
        axes = itertools.zip_longest(*(np.shape(each)[::-1] for each in operands), fillvalue=1)
        if _room(map(max, axes)) > 4 * max_size or _may_be_huge(statement.code, operands, max_size):
            return False
        try:
            with quietly():
                exec(statement.line, scope)
        except (*ERRORS, AttributeError):
            break
    return True


@st.composite
def cases(draw, max_size=100_000, max_calls=3, max_statements=12):
    # All choices come from one draw. Given one for each, Hypothesis spends most of its examples on
    # slight variations of others, and mixes in constants from whichever modules are imported.
    numbers = itertools.cycle(np.frombuffer(draw(st.binary(min_size=1024, max_size=1024)), "<u2").tolist())

    def pick(choices):
        return choices[next(numbers) % len(choices)]

    rank, dtype = pick([2, 2, 1, 2, 3, 3, 4]), pick(DTYPES)
    full = tuple(range(rank))
    arguments = [Argument(dtype, full)]
    for _ in range(pick([1, 0, 2])):
        axes = pick([full, full, full, full[1:], full[-1:], (*full[:-1], None), (None, *full[1:]), ()])
        arguments.append(Argument(pick([dtype, dtype, pick(DTYPES)]), axes))
    call = Call(
        _extents(pick, rank, max_size), _layouts(pick), pick(FILLS), pick([2, 2, 3, 1]), pick(NUMBERS)
    )
    statements, wanted = [], pick([n for n in (2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 10) if n <= max_statements])
    with quietly():
        named, _ = arguments_of(arguments, call)
        scope, arrays = NAMES | named, dict(list(named.items())[: len(arguments)])
        for _ in range(3 * wanted):
            try:
                statement = _statement(pick, scope, arrays, 4 * max_size)
            except (*ERRORS, AttributeError):
                continue
            statements += [statement] if statement else []
            if len(statements) == wanted:
                break
    assume(statements)
    # What nothing reads is returned, so that little of the program is dead code.
    read = " ".join(statement.code for statement in statements)
    results = tuple(
        name
        for name in arrays
        if (name[0] == "v" and not re.search(rf"\b{name}\b", read)) or not pick(range(1, 9)) % 8
    )
    calls = [call]
    for _ in range(pick([n for n in (0, 0, 0, 1, 1, 2) if n < max_calls])):
        place, other = pick(range(len(calls) + 1)), _other_call(pick, call, max_size)
        if _stays_small(arguments, statements, other, 4 * max_size):
            calls.insert(place, other)
    first = pick(range(6))
    cuts = (("max_segment_size", pick([1, 2, 3])),), (("op_range", (first, first + pick(range(1, 8)))),)
    options = pick([()] * 6 + list(cuts))
    return Case(
        tuple(arguments), tuple(statements), results, tuple(calls), options, pick([0, pick(range(1, 24))])
    )
