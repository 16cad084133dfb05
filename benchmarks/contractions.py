"""Time bare products of matrices on both sides of the limit between a fused sum and BLAS.

Each ratio is the time of NumPy's `@` over that of the product written as a fused sum. A star marks the
products that `fuse` chooses to fuse, where the ratio should not be below 1.
"""

import argparse

import numpy as np
from cpu import best_seconds, print_heading, print_row
from workloads import normal

import fusedsl

BLAS_SPIN_SECONDS = 0.15  # for which its threads keep the cores after a call
# Batch, rows, depth and columns. None stands for as many as make up the size.
SHAPES = [
    *((1, None, depth, 1) for depth in (3, 9, 64, 2048)),
    *((1, 1, None, columns) for columns in (1, 3, 9, 64, 2048)),
    *((1, None, side, side) for side in (2, 3, 4, 6, 9)),
    *((1, side, side, None) for side in (2, 3, 4, 6, 9, 16)),
    *((1, rows, depth, None) for rows, depth in ((2, 9), (9, 2), (3, 19), (19, 3))),
    *((1, None, depth, columns) for depth, columns in ((9, 2), (2, 9), (6, 3), (64, 2))),
    *((None, side, side, side) for side in (2, 3, 4, 5, 8)),
]


def as_sum(a, b):
    return (a[..., None, :] * b.mT[..., None, :, :]).sum(-1)


def ratio(a, b, rounds):
    is_chosen = not fusedsl.fuse(np.matmul).plan(a, b).fallbacks
    fused = fusedsl.fuse(np.matmul if is_chosen else as_sum)
    np.testing.assert_allclose(fused(a, b), a @ b, atol=1e-4 * a.shape[-1])
    repeats = max(1, 2**20 // max(a.size, b.size))
    calls = {"fused": lambda: fused(a, b), "blas": lambda: a @ b}
    seconds = best_seconds(calls, rounds, repeats, BLAS_SPIN_SECONDS if a.size + b.size > 1 << 15 else 0)
    return f"{seconds['blas'] / seconds['fused']:.1f}x{'*' * is_chosen}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--elements", type=int, nargs="+", default=[1 << 16, 1 << 22])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1 or min(options.elements) < 1:
        parser.error("--rounds and --elements must be positive")

    rng = np.random.default_rng(0)
    kinds = [(size, dtype) for size in options.elements for dtype in ("float32", "float64")]
    print_heading("batch, rows, depth, columns", *(f"{size:,} {dtype}" for size, dtype in kinds))
    for shape in SHAPES:
        cells = []
        for size, dtype in kinds:
            others = sorted(filter(None, shape))
            many = max(1, size // (others[-1] * (others[-2] if shape[0] is None else 1)))
            batch, rows, depth, columns = (extent or many for extent in shape)
            a, b = (normal(rng, (batch, *sides), dtype) for sides in ((rows, depth), (depth, columns)))
            cells.append(ratio(a, b, options.rounds))
        print_row(", ".join(str(extent or "n") for extent in shape), *cells)


if __name__ == "__main__":
    main()
