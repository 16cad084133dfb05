"""Follows a differentiated value through calls that break the graph, and through Python's numbers."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedsl.graph.dtypes import is_inexact
from fusedsl.graph.gradients.reverse import no_gradient
from fusedsl.graph.node import LibraryCall, Meaning, Node, Operation
from fusedsl.graph.terms import Term
from fusedsl.support.trees import flatten, leaves_of, map_leaves
from fusedsl.tracing.arrays import as_array, current, fresh, read
from fusedsl.tracing.numbers import is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.rules import special
from fusedsl.tracing.rules.creation import positions

# These only pick elements of the argument at this position.
_PICKERS: dict[Any, int] = {
    **dict.fromkeys((operator.getitem, np.take, np.delete, np.repeat, np.resize), 0),
    **dict.fromkeys((np.compress, np.extract), 1),
}


def call(
    varies: Callable[[Any], bool],
    run: Callable[[], Any],
    operation: Operation,
    function: Any,
    args: Any,
    kwargs: Any,
    mutates: bool,
) -> Any:
    """A result with no gradient rule is an error only if the gradient comes to need it."""
    session = current()
    varying = [leaf for leaf in leaves_of((args, kwargs)) if varies(leaf) and leaf.size]
    if not varying:
        return run()
    if function in (np.put, np.place, np.putmask, np.insert) and len(args) > 2 and not varies(args[1]):
        return _merged(function, kwargs, *args)
    if mutates:
        raise no_gradient(operation, "it does not fuse, and writes to an array")
    if (at := _PICKERS.get(function, len(args))) < len(args) and [*map(id, varying)] == [id(args[at])]:
        return _picked(function, args, kwargs, at)
    if function is np.partition and varies(args[0]) and len(args) > 1:
        return _partitioned(*args, **kwargs)
    result = run()
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    operands = tuple(read(leaf).node for leaf in leaves if is_proxy(leaf))
    nodes = iter(operands)
    plain = (next(nodes) if is_proxy(leaf) else peek(leaf) if is_number(leaf) else None for leaf in leaves)
    meaning = Meaning("library", operands, LibraryCall(function, structure, tuple(plain)))
    flat = result.sign if function is np.linalg.slogdet and args[0].dtype.kind != "c" else None

    def followed(leaf: Any) -> Any:
        is_float = isinstance(leaf, float | complex | np.inexact) and not is_proxy(leaf)
        if leaf is flat or not (is_float or (is_proxy(leaf) and is_inexact(leaf.dtype))):
            if leaf is None or is_proxy(leaf) or isinstance(leaf, int | str | np.generic):
                return leaf
            raise no_gradient(operation, f"it gives a {type(leaf).__name__}, which cannot be traced")
        if any(leaf is each for each in leaves):
            return leaf
        node: Node = read(as_array(leaf)).node
        session.graph.recording = operation
        term = Term(session, session.graph.alias(node, meaning))
        session.graph.recording = None
        return fresh(term, None if is_float else leaf._order, scalar=is_float or leaf._is_scalar)

    return map_leaves(followed, result)


def _picked(function: Any, args: Any, kwargs: Any, at: int) -> Any:
    """The function picks among the elements' positions, and a gather fetches the elements there."""
    array, indices = args[at], list(filter(is_proxy, leaves_of(args[1:])))
    if function is operator.getitem and indices and all(map(_is_integer, indices)):  # NumPy gives a view
        return array[map_leaves(lambda leaf: operator.index(leaf) if is_proxy(leaf) else leaf, args[1])]
    places = positions(array.size).reshape(array.shape)
    picked = current().dispatch(function, (*args[:at], places, *args[at + 1 :]), kwargs)
    return np.take(array, picked)


def _merged(function: Any, kwargs: Any, array: Any, where: Any, values: Any, *rest: Any) -> Any:
    """The same for a function that puts `values` among the elements of `array`."""
    array, values = as_array(array), as_array(values)
    own = positions(array.size).reshape(array.shape)
    others = positions(values.size).reshape(values.shape) + array.size
    pool = np.concatenate([array, values], axis=None, dtype=array.dtype, casting="unsafe")
    picked = current().dispatch(function, (own, where, others, *rest), kwargs)
    if function is np.insert:
        return pool[picked]
    array[...] = pool[own]
    return None


def _is_integer(index: Any) -> bool:
    return not index.ndim and index.dtype.kind in "iu"


def _partitioned(a: Any, kth: Any, axis: Any = -1, *_: Any, **__: Any) -> Any:
    return np.take_along_axis(a, np.argpartition(a, kth, axis), axis)


def _scalar(x: Any, dtype: Any = np.float64) -> Any:
    if is_proxy(x) and x.size != 1:
        raise TypeError("only length-1 arrays can be converted to Python scalars")
    return x.astype(dtype).reshape(())[()] if is_proxy(x) else x


def _on_scalars(function: Callable[..., Any], dtype: Any) -> Callable[..., Any]:
    return lambda *args: function(*(_scalar(each, dtype) for each in args))


def _logarithm(x: Any, *base: Any) -> Any:
    return np.log(x) / np.log(*base) if base else np.log(x)


def _by_formula(name: str) -> Callable[[Any], Any]:
    return lambda x: fresh(special.UFUNCS[name](read(x)), scalar=True)


def _number_functions() -> dict[Any, Callable[..., Any]]:
    same = (
        "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs copysign degrees radians"
    )
    renamed = "asin acos atan atan2 asinh acosh atanh"
    by_name: dict[str, Any] = {name: getattr(np, name) for name in f"{same} {renamed} pow fmod".split()}
    by_name |= {"log": _logarithm, "erf": _by_formula("erf"), "erfc": _by_formula("erfc")}
    by_name |= {"lgamma": _by_formula("gammaln"), "hypot": lambda *xs: np.sqrt(sum(x * x for x in xs))}
    table = {getattr(math, name): _on_scalars(f, np.float64) for name, f in by_name.items()}
    on_complex = (name for name in by_name if hasattr(cmath, name))
    table |= {getattr(cmath, name): _on_scalars(by_name[name], np.complex128) for name in on_complex}
    table |= {getattr(math, name): _truth(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")}
    table |= {getattr(math, name): _whole(getattr(np, name)) for name in ("floor", "ceil")}
    return table | {float: _scalar, complex: _on_scalars(lambda x, y=0: x + 1j * y, np.complex128)}


def _truth(test: np.ufunc) -> Callable[[Any], bool]:
    return lambda x: bool(test(_scalar(x)))


def _whole(rounding: np.ufunc) -> Callable[[Any], int]:
    return lambda x: int(rounding(_scalar(x)))


_ON_NUMBERS = _number_functions()


def for_numbers(function: Any) -> Callable[..., Any] | None:
    """NumPy's form of `float`, `complex` or a function of `math`. Its result is a NumPy scalar."""
    return _ON_NUMBERS.get(function) if type(function) in (type, type(len)) else None


def converted(array: Any, method: str, *args: Any) -> Any:
    """What `item` or `tolist` gives, with NumPy scalars in place of Python's numbers."""
    if method == "tolist" and array.ndim:
        return [converted(row, method) for row in array]
    index = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
    element = array.ravel()[index] if len(index) == 1 else array[index] if index else array
    return _scalar(element, np.result_type(array.dtype if array.dtype.kind == "c" else float, float))
