"""Awkward values of every type, and a comparison that counts units in the last place."""

import itertools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(code) for code in "bhilBHIL"]
FLOATS = [np.dtype(code) for code in "efd"]
COMPLEX = [np.dtype(code) for code in "FD"]
ALL_TYPES = [np.dtype(bool), *INTEGERS, *FLOATS, BFLOAT16, *COMPLEX]


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 12, 31, 32, 63, 64, 100, high // 2 + 1, high - 1, high, low, low + 1]
        return np.array(values + [-1, -2, -7, -100] * (dtype.kind == "i"), dtype)
    info = ml_dtypes.finfo(dtype)
    if dtype.kind == "c":
        sizes = [0, 1e-3, 0.6, 1, 2.5, 30, float(info.tiny), float(info.max) / 4, np.inf]
        parts = [np.nan, *sizes, *(-float(size) for size in sizes)]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    limits = [float(info.smallest_subnormal), float(info.tiny), float(info.max), np.inf]
    sizes = [0.0, 1e-3, 0.1, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 10.3, 89, 200.7, 720, *limits]
    return np.array([np.nan, *sizes, *(-size for size in sizes)]).astype(dtype)


def pairs(first, second):
    """Each awkward value of one type against each of the other."""
    a, b = (values[:: 1 + len(values) // 60] for values in (awkward(first), awkward(second)))
    return np.repeat(a, len(b)), np.tile(b, len(a))


def mismatches(got, want, ulps=0, *, signed_zeros=True):
    """Where two arrays of one type differ. Complex errors count against the larger part."""
    if want.dtype.kind in "biu":
        return got != want
    info = ml_dtypes.finfo(want.dtype)
    got, want = got.astype(complex), want.astype(complex)
    wrong = np.zeros(want.shape, bool)
    with np.errstate(all="ignore"):
        size = np.maximum(*(np.where(np.isfinite(x), abs(x), 0) for x in (want.real, want.imag)))
        slack = ulps * np.maximum(size * float(info.eps), float(info.smallest_subnormal))
        for ours, theirs in ((got.real, want.real), (got.imag, want.imag)):
            wrong |= ~((ours == theirs) | (abs(ours - theirs) <= slack) | (np.isnan(ours) & np.isnan(theirs)))
            wrong |= signed_zeros & (ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs))
    return wrong
