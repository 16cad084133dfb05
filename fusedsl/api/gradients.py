"""`grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.api.function import FusedFunction, FusedMethod
from fusedsl.api.options import OptionValues, for_gradient
from fusedsl.support.trees import flatten, unflatten
from fusedsl.tracing.gradients import transforms

Argnums = int | Sequence[int]


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> FusedFunction[..., Any]:
    """The fused gradient of `f`, which gives a real scalar, in the positional arguments `argnums`.

    With `has_aux`, `f` gives `(scalar, aux)`, and the result is `(gradient, aux)`.
    """
    return _gradient_of(f, argnums, has_aux, "grad")


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> FusedFunction[..., Any]:
    """As `grad`, but the result is `(f(...), gradient)`."""
    return _gradient_of(f, argnums, has_aux, "value_and_grad")


def _unwrapped(f: Any, transform: str) -> tuple[Callable[..., Any], OptionValues]:
    """The plain function, and the options for its gradient."""
    if not callable(f):
        raise TypeError(f"{transform} takes a function; it got a {type(f).__name__}")
    return (f.__wrapped__, for_gradient(f._values)) if isinstance(f, FusedFunction | FusedMethod) else (f, {})


def _gradient_of(f: Any, argnums: Any, has_aux: bool, transform: str) -> FusedFunction[..., Any]:
    function, values = _unwrapped(f, transform)
    try:
        is_many = isinstance(argnums, tuple | list | range)
        argnums = tuple(map(operator.index, argnums)) if is_many else operator.index(argnums)
    except TypeError:
        raise TypeError(f"argnums must be an integer or a tuple of integers, not {argnums!r}") from None
    body = functools.partial(transforms.gradient, function, argnums, bool(has_aux), transform != "grad")
    fused = FusedFunction(body, values)
    own = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
    fused.__name__ = fused.__qualname__ = fused._driver.name = f"{transform}({own})"
    fused.__doc__ = f"fusedsl.{transform} of {own}, with argnums={argnums}."
    return fused


_forward, _pull = FusedFunction(transforms.forward, {}), FusedFunction(transforms.pull, {})


def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`(f(*args), pullback)`. From a cotangent like that result, `pullback` gives the gradients."""
    result, history = _forward(_unwrapped(f, "vjp")[0], *args)
    arguments: list[Any] = []
    of_result, of_arguments = flatten(result, []), flatten(args, arguments)
    is_given = [leaf is not None for leaf in arguments]

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        leaves: list[Any] = []
        if flatten(cotangent, leaves) != of_result:
            raise TypeError("a cotangent must be nested as the function's result is")
        gradients = iter(_pull(history, tuple(leaves)))
        return unflatten(of_arguments, (next(gradients) if each else None for each in is_given))  # type: ignore[no-any-return]

    return result, pullback
