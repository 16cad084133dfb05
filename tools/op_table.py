"""Writes docs/ops.md from the rule table. Run it after adding a rule: python tools/op_table.py"""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fusedsl.tracing import methods, sparse_masks
from fusedsl.tracing.rules import contractions, reductions, scatters, searching, special, ufuncs
from fusedsl.tracing.rules.differences import MAX_TAPS
from fusedsl.tracing.rules.joining import MAX_PIECES
from fusedsl.tracing.rules.sorting import MAX_SORTED
from fusedsl.tracing.rules.table import LIBRARY_FUNCTIONS, RULES, STEERED_RULES

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"

# The page must be the same whichever NumPy writes it.
SINCE_NUMPY_2_1 = {"reductions": ("cumulative_sum", "cumulative_prod"), "joining": ("unstack",)}

HEADINGS = {
    "compositions": "Elementwise",
    "reductions": "Reductions and scans",
    "statistics": "Statistics and norms",
    "products": "Products",
    "differences": "Differences and filters",
    "searching": "Look-ups in sorted tables",
    "creation": "Creation",
    "shapes": "Views, copies and questions",
    "joining": "Joining, splitting and repeating",
    "indexing": "Gathers",
    "assignment": "Assignment",
    "histograms": "Histograms",
    "sorting": "Short sorts",
}

TEMPLATE = """\
# What fuses

`tools/op_table.py` writes this page from the rule table.

Any NumPy call works under `@fuse`, in one of three ways. `f.plan(...)` shows which.

| Way | What happens |
|---|---|
| Fused | The call becomes part of a kernel. |
| Library call | NumPy or a GPU library runs it between kernels. Its result's shape is known, so later calls can skip the Python body. |
| Graph break | What was recorded runs, NumPy runs the call, and tracing goes on. This is the way of every call that is not listed here. |

The fused types are bool, all integers, float16, float32, float64, complex64, complex128 and
`ml_dtypes.bfloat16`.

## Ufuncs

They take `out=`, `where=`, `dtype=`, `casting=` and `order=`, and so does `.outer`.

{ufuncs}

These break the graph on complex numbers: {not_complex}.

| Method | Fused for |
|---|---|
| `.reduce` | {reducing}; the bitwise ones on booleans only |
| `.accumulate` | {accumulating} |
| `.at` | {at} |

## Functions

| Kind | Names in `numpy` |
|---|---|
{functions}

Array methods and properties follow the functions of the same name: {methods}.

## Indexing

| Form | Way |
|---|---|
| Slices, integers, `None` and `...`, read or assigned | Fused; a read is a view |
| `x[indices]`, `x[i, j]`, `x[np.argmax(y)]` | Fused; a bad index raises `IndexError` and reads nothing outside the array |
| `x[mask] = scalar`, `x[mask] = values`, `x[mask] = f(y[mask])` | Fused, also where the mask picks rows or columns |
| `x[mask].sum()`, `points[labels == k].mean(0)`, `x[:, mask].max(1)` | Fused |
| `x[:, mask]` or `x[mask]` on a stored host array of {counted:,} elements or more, where a stored mask picks under 1 in {sparse} rows or columns, or 1 in {sparse_elements} elements | Graph break: NumPy reads only those. Each call samples the mask. If the picked rows are each reduced, calls after the first store a computed mask for this, and 1 in {sparse_rows} is enough. Writes to rows always fuse, and under `strict=True` all of it does |
| `x[indices] = values` | Fused; of repeated indices the last wins. A bad one raises `IndexError`, and nothing is written |
| `y[y > 0]`, where `y` is `x[mask]` | One selection, by both masks |
| Other uses of `x[mask]`, where the mask is computed | Graph break: the length depends on the data. Elementwise work on the selection comes before it, at full size, unless an earlier call picked under 1 in {sparse_share} of {counted:,} elements or more |
| `matrix[np.argmax(y)]`, `x[: count]` with a computed `count` | Graph break: NumPy gives a view whose place depends on the data. From a GPU, only the index is fetched |

## Scatters

Assignment through index arrays, `ufunc.at`, `bincount` and the histograms take what computes their indices and values
into their own kernel. Sums give the same bits on every run, with any number of threads. They add in another order than
NumPy's. On the CPU, NumPy makes an update that names under 1 in {sparse} places of a large array, or 1 in {in_memory}
if that is in memory already.

`bincount` must know its length. If the indices are sure to be below `minlength`, as after `% n`, there is no graph break.

## Products

`@`, `dot`, `inner`, `tensordot` and `einsum` are one operation. A thin one is a sum that fuses with its neighbours, and
the rest go to BLAS or a GPU library. `python benchmarks/contractions.py` times both sides of these limits.

| A product is thin if | Example |
|---|---|
| One side is a vector | `image @ weights`, `x.T @ errors` |
| One side has at most {thin} elements | `points @ rotation.T` |
| One side has at most {planar}, and the other's long axis is its last in memory and the result's | `np.einsum("qxy,qd->dxy", f, directions)` |
| Each matrix of a batch takes at most {small} multiplications | `np.einsum("nki,nkj->nij", f, f)` for 3 by 3 |
| NumPy has no BLAS for the type, on the CPU | Integers, float16. Not booleans with sums of over {boolean} terms, which NumPy ends at the first true one |

On the CPU, BLAS also makes a product of a vector with {blas:,} or more dense floats, if nothing would fuse with it.
It does not where the matrix has short lines (under {summed_line} elements if they are summed, or else {kept_line}), nor beside another large
kernel, which would have to share the cores with BLAS's threads.

Complex products fuse only as inner products, or as an `einsum` in which one array has every axis.

## scipy.special

For real numbers: {scipy}.

| Function | Tested against mpmath to, in ULP |
|---|---:|
| `erf`, `erfc`, `log_expit`, `entr`, `rel_entr` | 4 |
| `ndtr`, `erfinv` | 5 |
| `log_ndtr`, `ndtri`, `gammaln`, `digamma`, `i0` | 6 |

The bounds hold for float32 and float64. Below 0, `gammaln` and `digamma` have zeros, and their error counts against
the largest of the result, the function at `1 - x`, and 1. `logsumexp`, `softmax` and `log_softmax` subtract the
maximum as SciPy does, and are as accurate as the `exp`, `log` and sum that they are made of.

## Random numbers

The draws of [`fusedsl.random`](random.md) fuse. NumPy's generators run outside the kernels.

## Library calls

{library}

## Uses that do not fuse

| Function | Use | Way |
|---|---|---|
| `matmul`, `dot`, `inner`, `tensordot`, `einsum`, `cov`, `corrcoef` | No [thin](#products) side | Library call |
| `sort`, `median` | More than {sorted} elements along the axis, or a stable sort of floats | Library call |
| `argmin`, `argmax` | Along rows of {searched_row} or more of a stored host mask of {searched:,} elements or more, as NumPy stops at the answer | Library call |
| `partition` | More than {sorted} elements along the axis | Graph break |
| `bincount` | Its length depends on the data | Kernels, with a graph break for the length |
| `allclose`, `array_equal` | They return a Python `bool` | One kernel, then a graph break |
| `convolve`, `correlate` | A second argument of more than {taps} elements, or longer than the first | Library call |
| `concatenate`, `stack` | More than {pieces} arrays | Graph break |
| `pad` | Modes other than constant, edge, wrap, reflect and symmetric | Graph break |
| `piecewise` | Functions as pieces | Graph break |
| `repeat` | Counts that depend on an argument array | Graph break |
| `insert`, `delete` | More than one place | Graph break |
| `linalg.norm` | Matrix norms that need singular values | Graph break |
| `prod`, `min`, `max`, `argmin`, `argmax`, `cumprod`, `clip` | Complex numbers | Graph break |
| `view` | A dtype of another size | Graph break |
| Functions that are no ufuncs | An `out=` of another type or shape than the result | Graph break |

## Where single operations differ from NumPy

| Operation | Difference |
|---|---|
| Complex multiplication | Each product is rounded. NumPy contracts them on some processors, so last bits, and results that overflow, can differ. |
| Complex functions | Errors count against the larger part. In a power, they grow with `abs(exponent * log(base))`, as NumPy's do, and `log1p` is NumPy's `log(1 + z)`, which loses digits near 0. A zero or an infinity beside a NaN may have the other sign. |
| `x ** 0.5`, `np.power(x, 0.5)` | A literal 0.5 is a square root, so `-inf` gives NaN and `-0.0` stays. NumPy does that for arrays under `**`, but not for its scalars, nor in each version's `np.power`. |
| Float to integer casts | For NaN and values out of range, NumPy's result depends on the processor, and ours may be another. |
| `maximum`, `minimum`, `fmax`, `fmin` | Between `0.0` and `-0.0`, either may win. |
| `searchsorted`, `interp` | On a table that is not sorted, the results mean nothing, and are not NumPy's. On the host, {swept_keys:,} keys or more that look ascending go to NumPy, which is quicker for them, unless `searchsorted` has at most {searched_anyway} entries. |
| `ufunc.at` | On a read-only array it raises `ValueError`, where some versions of NumPy write all the same. |
| Gathers, `einsum` | The result is in C order where NumPy may choose another. |
| Errors that data decide | They are raised when the kernels run, so an error that shapes decide on a later line comes first. |
"""  # noqa: E501


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(listing(names), 100)


def public_names(function: Any) -> list[str]:
    """Its paths below `numpy`. Methods and operators have none."""
    homes = {"": np, "linalg.": np.linalg, "fft.": np.fft, "lib.stride_tricks.": np.lib.stride_tricks}
    name = function.__name__
    return [path + name for path, home in homes.items() if getattr(home, name, None) is function]


def module_of(rule: Any) -> str:
    return str(getattr(rule, "func", rule).__module__).rpartition(".")[2]


def render() -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for function, rule in (RULES | STEERED_RULES).items():
        groups["library" if function in LIBRARY_FUNCTIONS else module_of(rule)] += public_names(function)
    for module, names in SINCE_NUMPY_2_1.items():
        groups[module] += names
    if unlisted := set(groups) - {*HEADINGS, "library", "draws"}:
        raise LookupError(f"no heading for the rules in {sorted(unlisted)}")
    in_numpy = ufuncs.NAMES
    takes_complex = {name for name in in_numpy if any(t[0] == "D" for t in getattr(np, name).types)}
    return TEMPLATE.format(
        ufuncs=paragraph(in_numpy),
        scipy=listing("digamma" if name == "psi" else name for name in (*special.UFUNCS, *special.FUNCTIONS)),
        at=listing(ufunc.__name__ for ufunc in scatters.AT_UFUNCS),
        sorted=MAX_SORTED,
        sparse_share=sparse_masks.MAX_SPARSE_SHARE,
        sparse_elements=sparse_masks.SPARSE_SHARE_OF_ELEMENTS,
        sparse_rows=sparse_masks.SPARSE_SHARE_BY_ROW,
        swept_keys=searching.MIN_SWEPT_KEYS,
        searched_anyway=searching.MAX_SEARCHED_ANYWAY,
        counted=sparse_masks.MIN_COUNTED,
        searched=reductions.MIN_SEARCHED,
        searched_row=reductions.MIN_SEARCHED_ROW,
        boolean=contractions.MAX_BOOLEAN_DEPTH,
        sparse=scatters.SPARSE_SHARE,
        in_memory=scatters.SPARSE_SHARE_IN_MEMORY,
        blas=contractions.MIN_BLAS_ELEMENTS,
        summed_line=contractions.MIN_BLAS_SUMMED_LINE,
        kept_line=contractions.MIN_BLAS_KEPT_LINE,
        thin=contractions.MAX_THIN_MATRIX,
        planar=contractions.MAX_THIN_OVER_PLANES,
        small=contractions.MAX_SMALL_PRODUCT,
        not_complex=listing(takes_complex - ufuncs.COMPLEX_NAMES),
        reducing=listing(ufunc.__name__ for ufunc in reductions.REDUCING_UFUNCS),
        accumulating=listing(ufunc.__name__ for ufunc in reductions.ACCUMULATING_UFUNCS),
        functions="\n".join(
            f"| {heading} | {listing(groups[module])} |" for module, heading in HEADINGS.items()
        ),
        methods=listing(name for name in (*methods.METHODS, *methods.PROPERTIES) if _has_rule(name)),
        library=paragraph(groups["library"]),
        taps=MAX_TAPS,
        pieces=MAX_PIECES,
    )


def _has_rule(method: str) -> bool:
    function = getattr(methods, method, None) or getattr(np, method, None)
    return method in methods.PROPERTIES or function in RULES or isinstance(function, np.ufunc)


if __name__ == "__main__":
    PAGE.write_text(render())
