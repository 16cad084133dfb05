"""Random programs against NumPy. Set FUSEDSL_TEST_PROGRAMS for a longer run.

They work on integers, whose wrapping arithmetic has one right answer in any order, so every result
is compared exactly. What they exercise is the graph: views, cuts, merges, writes and guards.
"""

import itertools
import os
import random

import numpy as np
import pytest
from support.compare import check

from fusedsl import fuse
from fusedsl.graph.trees import leaves_of

pytestmark = pytest.mark.filterwarnings("ignore::fusedsl.FusionWarning")

PROGRAMS = int(os.environ.get("FUSEDSL_TEST_PROGRAMS", "40"))
EXTENTS = (0, 1, 1, 2, 2, 3, 4, 4, 4, 6, 6, 6, 8, 9, 12, 33)


def random_slice(rng):
    ends = [None, None, None, 0, 1, 2, -1, -2]
    return rng.choice([":", ":", f"{rng.choice(ends)}:{rng.choice(ends)}:{rng.choice([1, 1, -1, 2, -3])}"])


def random_key(rng, array):
    items = [rng.choice(["0", "-1"]) if rng.random() < 0.15 else random_slice(rng) for _ in array.shape]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), "None")
    return ", ".join([*items, "..."])


def random_statement(rng, values, name):
    """A line of code, which may well be illegal for these shapes."""
    names = list(values)
    a, b = rng.choice(names[-3:] + names), rng.choice(names)
    array = values[a]
    axis = rng.randrange(max(array.ndim, 1))
    axes = tuple(at for at in range(array.ndim) if rng.random() < 0.5)
    fold, keep = rng.choice(["sum", "max", "min", "sum"]), rng.random() < 0.6
    expressions = [
        *[f"{a} {rng.choice('+-*^')} {b}"] * 6,
        f"{a} * 3 + n",
        f"{a} // 7 % 5 + {a} ** 3 // 3 // 2 // n // 5",  # dear enough to be stored
        f"np.where({a} > {b}, {a}, -1)",
        *[f"{a}[{random_key(rng, array)}]"] * 3,
        f"{a}.T",
        f"np.transpose({a}, {rng.sample(range(array.ndim), array.ndim)})",
        f"{a}.reshape({rng.choice(['-1', '-1, 2', '3, -1', '-1, n', '2, -1, 2'])})",
        f"{a}.reshape({b}.shape)",
        f"{a}.copy()",
        *[f"{a}.{fold}({axes}, keepdims={keep})"] * 3,
        *[f"{a} - {a}.{fold}({axes}, keepdims=True)"] * 2,
        f"{a}.argmax({rng.choice([axis, None])}, keepdims={keep})",
        f"np.cumsum({a}, {axis})",
        f"np.concatenate([{a}, {b}], {axis})",
        f"np.roll({a}, n, {axis})",
        f"np.pad({a}, (1, 2), {rng.choice(['constant', 'edge', 'reflect', 'wrap'])!r})",
        f"np.take({a}, {b} % {a}.shape[{axis}], {axis})",
        f"np.sort({a}, {axis})",
        f"{a} + 1 if {b}.sum() % 2 else {a} * 2" if rng.random() < 0.3 else f"-{a}",
    ]
    writes = [
        f"{a} += {b}",
        f"{a}[{random_key(rng, array)}] = {b}",
        f"{a}[{random_key(rng, array)}] {rng.choice(['=', '+=', '*='])} 3",
        f"{a}[{random_key(rng, array)}] -= {a}[{random_key(rng, array)}]",
        f"{a}[{a} > {b}] = 5",
    ]
    return rng.choice(writes) if rng.random() < 0.2 else f"{name} = {rng.choice(expressions)}"


def random_arguments(seed, scale=1):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(1, 3))]
    shape = [extent * scale if extent > 1 else extent for extent in shape]
    base = numbers.integers(-50, 50, [2 * extent + 1 for extent in shape])
    x, y = (base[tuple(slice(start, start + extent) for extent in shape)] for start in (0, 1))
    x = rng.choice([x, x.copy(), x.copy(), x.T.copy().T, x[::-1]])
    y = rng.choice([y, y.copy(), y.copy(), x, y[:1].copy()])
    return {"x": x, "y": y, "z": numbers.integers(-50, 50, shape[-1:])}


def random_program(seed):
    rng, values, lines = random.Random(seed), random_arguments(seed), []
    for _ in range(rng.randint(3, 24)):
        line = random_statement(rng, values, f"v{len(lines)}")
        scope = {"np": np, "n": 2, **values}
        try:
            with np.errstate(all="ignore"):
                exec(line, scope)
        except (ValueError, IndexError, TypeError):
            continue
        made = {name: value for name, value in scope.items() if name[0] in "vxyz"}
        if all(value.size < 20_000 and value.ndim < 6 for value in made.values()):
            values = made
            lines.append(line)
    results = {list(values)[-1], *rng.sample(list(values), rng.randint(0, 3))}
    return "\n    ".join(["def program(x, y, z, n):", *lines, f"return {', '.join(sorted(results))}"])


def sharing(function, seed, scale, n):
    """Which of the arguments and results share memory."""
    args = list(random_arguments(seed, scale).values())
    with np.errstate(all="ignore"):
        arrays = args + leaves_of(function(*args, n))
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


def run_program(seed, device):
    source, scope = random_program(seed), {"np": np}
    exec(source, scope)
    rng = random.Random(seed)
    options = rng.choice(
        [{}, {}, {}, {"max_segment_size": rng.randint(1, 3)}, {"op_range": (2, rng.randint(2, 9))}]
    )
    fused = fuse(scope["program"], **options)
    print(source, options)
    for scale, n in [(1, 2), (2, 2), (1, 3)]:
        try:
            with np.errstate(all="ignore"):
                scope["program"](**random_arguments(seed, scale), n=n)
        except (ValueError, IndexError) as error:
            if device == "cpu" and isinstance(error, ValueError):
                with pytest.raises(ValueError), np.errstate(all="ignore"):
                    fused(**random_arguments(seed, scale), n=n)
        else:
            check(fused, *random_arguments(seed, scale).values(), n, device=device)
            if device == "cpu":
                assert sharing(fused, seed, scale, n) == sharing(scope["program"], seed, scale, n)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_on_the_cpu(seed):
    run_program(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(PROGRAMS, PROGRAMS + PROGRAMS // 5))
def test_on_a_gpu(seed):
    run_program(seed, "cuda")
