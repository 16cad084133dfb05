"""The bodies of `grad` and `vjp`. Each runs inside a trace, as the body of any fused function does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.graph.dtypes import is_float, is_inexact, widened
from fusedsl.graph.gradients.cotangents import Cotangent
from fusedsl.graph.terms import Term
from fusedsl.graph.views import Order
from fusedsl.support.trees import leaves_of, map_leaves
from fusedsl.tracing import methods
from fusedsl.tracing.arrays import as_array, current, fresh, read
from fusedsl.tracing.gradients.backward import Backward, Held
from fusedsl.tracing.gradients.checkpoints import Record
from fusedsl.tracing.gradients.levels import Level
from fusedsl.tracing.numbers import as_size, is_number, peek
from fusedsl.tracing.proxy import is_proxy
from fusedsl.tracing.session import Session, active


def call_user(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The one place where a function that is being differentiated is called."""
    return current().outside.call(function, *args, **kwargs)


def _tracing() -> Session:
    if (session := active.get()) is None:
        raise FusionError(
            "a gradient needs its function to be traced, but this call runs unfused. "
            "Pass plain arrays, and not pandas objects, masked arrays or other subclasses"
        )
    return session


class Layout(NamedTuple):
    """What a gradient has in common with its argument."""

    label: int
    shape: tuple[Any, ...]
    dtype: Any
    order: Order
    device: str
    is_scalar: bool

    @classmethod
    def of(cls, array: Any, label: int) -> Layout:
        return cls(label, array.shape, read(array).dtype, array._order, array.device, array._is_scalar)

    def gradient(self, held: Held | None) -> Any:
        session, shape = current(), tuple(map(as_size, self.shape))
        term = read(held.array) if held else Term.number(session, 0, self.dtype)
        term = _conjugate(term).cast(self.dtype)
        term = term if session.facts.same_shape(term.node.shape, shape) else term.stretched(shape)
        order = self.order and tuple(map(int, self.order))
        return fresh(term if term.node.device else term.placed(self.device), order, scalar=self.is_scalar)


def _conjugate(term: Term) -> Term:
    """Between the cotangents of a complex number's two parts, and the convention of JAX and autograd."""
    return term.real.plus_imaginary(-term.imag) if term.dtype.kind == "c" else term


def _as_proxy(leaf: Any) -> Any:
    """None for what is neither an array nor a number."""
    if is_number(leaf) and not is_proxy(leaf):
        return fresh(read(as_array(leaf)), scalar=True)
    return leaf if is_proxy(leaf) else as_array(leaf.copy()) if isinstance(leaf, list) else None


def _described(value: Any) -> str:
    if is_proxy(value) or type(value) is np.ndarray:
        return f"{value.dtype} with shape {tuple(map(peek, value.shape))}"
    return f"a value of type {type(peek(value)).__name__}"


def _marked(level: Level, argument: Any, position: int, layouts: list[Layout]) -> Any:
    """The argument, with arrays of their own that the gradient is taken in."""

    def mark(leaf: Any) -> Any:
        if leaf is None:
            return None
        array = _as_proxy(leaf)
        if array is None or not is_inexact(array.dtype):
            raise TypeError(
                f"a gradient needs floating-point or complex numbers, but argument {position} holds "
                f"{_described(leaf)}. Convert it, or leave it out of those that are differentiated"
            )
        session, label = level.session, level.new_label()
        with session.lock:
            layout = Layout.of(array, label)
            layouts.append(layout if is_proxy(leaf) or not is_number(leaf) else layout._replace(device="cpu"))
            level.add_source(source := session.graph.alias(read(array).node), label)
        return fresh(Term(session, source), array._order, scalar=array._is_scalar)

    return map_leaves(mark, level.session.outside.opened(argument, wholly=True))


def _gradients(backward: Backward, layouts: Sequence[Layout]) -> list[Any]:
    session = backward.session
    with backward.recording():
        arrays = [layout.gradient(backward.totals.get(int(layout.label))) for layout in layouts]
    # A host scalar goes to a device by value, and its gradient has to come back.
    return [
        methods.on_values(methods.element, array)
        if array.device != layout.device and not session.tape.varies(array)
        else array
        for array, layout in zip(arrays, layouts, strict=True)
    ]


def _arranged(tree: Any, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return map_leaves(lambda leaf: None if leaf is None else next(remaining), tree)


def _positions(argnums: int | tuple[int, ...], count: int) -> list[int]:
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-count <= at < count for at in chosen):
        raise TypeError(f"argnums={argnums} needs more than the {count} positional arguments of this call")
    return [at % count for at in chosen]


def _loss(value: Any, has_aux: bool) -> Any:
    loss = None if isinstance(value, list) else _as_proxy(value)
    if loss is None or loss.ndim or not is_float(loss.dtype):
        advice = "Sum or index it, or use fusedsl.vjp"
        if isinstance(value, tuple | list) and not has_aux:
            advice = "To return other values beside it, pass has_aux=True"
        raise TypeError(
            f"a gradient needs a real scalar, but the function gave {_described(value)}. {advice}"
        )
    return loss


def gradient(
    function: Callable[..., Any],
    argnums: int | tuple[int, ...],
    has_aux: bool,
    with_value: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    session, positions = _tracing(), _positions(argnums, len(args))
    layouts: dict[int, list[Layout]] = {at: [] for at in positions}
    with session.tape.level() as level:
        marked = [_marked(level, x, at, layouts[at]) if at in layouts else x for at, x in enumerate(args)]
        shapes = {at: map_leaves(lambda leaf: leaf is not None or None, marked[at]) for at in layouts}
        result = call_user(function, marked, kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"with has_aux=True the function must give a pair, but it gave {_described(result)}"
            )
        loss = _loss(result[0] if has_aux else result, has_aux)
        with session.lock:
            value = read(loss)
    del marked, loss
    result = result if with_value else result[1] if has_aux else None  # or a flush would compute the loss
    backward = Backward(session)
    with backward.recording():
        seed = Cotangent(Term.number(session, 1, widened(value.dtype)))
        backward.through_graph([(value.node, seed)], level.sources, session.graph.meanings)
    backward.through_records(level.records)
    gradients = tuple(_arranged(shapes[at], _gradients(backward, layouts[at])) for at in positions)
    chosen = gradients[0] if isinstance(argnums, int) else gradients
    return (result, chosen) if with_value else (chosen, result) if has_aux else chosen


class History(NamedTuple):
    """All that a pullback needs."""

    records: tuple[Record, ...]
    arguments: tuple[Layout, ...]
    results: tuple[Layout | None, ...]  # for each leaf that varies


def forward(function: Callable[..., Any], /, *args: Any) -> tuple[Any, History]:
    session = _tracing()
    layouts: list[Layout] = []
    with session.tape.level() as level:
        result = call_user(function, [_marked(level, x, at, layouts) for at, x in enumerate(args)], {})
        arrays = [leaf if session.tape.varies(leaf) else None for leaf in leaves_of(result)]
        with session.lock:
            nodes = [None if array is None else read(array).node for array in arrays]
            labels = level.record(filter(None, nodes), session.tape.keeper())
    pairs = zip(arrays, nodes, strict=True)
    results = tuple(Layout.of(array, labels[node]) if node in labels else None for array, node in pairs)
    return result, History(tuple(level.records), tuple(layouts), results)


def pull(history: History, cotangents: Sequence[Any]) -> list[Any]:
    """From a cotangent for each leaf of the result, to a gradient for each leaf of the arguments."""
    backward = Backward(_tracing())
    for layout, cotangent in zip(history.results, cotangents, strict=True):
        if layout is None or cotangent is None:
            continue
        array, (label, shape, dtype, *_) = _as_proxy(cotangent), layout
        if array is None or array.shape != shape or not np.can_cast(array.dtype, widened(dtype), "same_kind"):
            raise TypeError(
                f"a cotangent must be like its result, {dtype} with shape {tuple(map(peek, shape))}, "
                f"but it is {_described(cotangent)}"
            )
        with backward.recording():
            backward.add(int(label), Cotangent(_conjugate(read(array).cast(widened(dtype)))))
    backward.through_records(list(history.records))
    return _gradients(backward, history.arguments)
