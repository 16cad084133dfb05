"""Takes nested tuples, lists, dicts, named tuples and dataclasses apart, and puts them together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from fusedsl.support.keys import exact_key

# None for a leaf; otherwise (type, keys, exact keys, the children's structures).
Structure: TypeAlias = tuple[Any, ...] | None


@lru_cache(maxsize=1024)
def is_container(kind: type) -> bool:
    if kind in (tuple, list, dict, slice):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    return dataclasses.is_dataclass(kind) and not getattr(kind, "is_leaf", False)


def children(container: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]]:
    """A container's keys, if it has any, and its items."""
    if type(container) is dict:
        return tuple(container), tuple(container.values())
    if type(container) is slice:
        return None, (container.start, container.stop, container.step)
    if isinstance(container, tuple | list):
        return None, tuple(container)
    fields = [field.name for field in dataclasses.fields(container) if hasattr(container, field.name)]
    keys = tuple(dict.fromkeys([*fields, *getattr(container, "__dict__", ())]))
    return keys, [getattr(container, key) for key in keys]


def assemble(kind: Any, keys: tuple[Any, ...] | None, items: Iterable[Any]) -> Any:
    """The inverse of `children`. It runs none of the user's constructors."""
    if kind is slice:
        return slice(*items)
    if keys is None:
        return list(items) if kind is list else tuple.__new__(kind, items)
    return refill({} if kind is dict else object.__new__(kind), keys, items)


def refill(container: Any, keys: tuple[Any, ...] | None, items: Iterable[Any]) -> Any:
    """Give a mutable container these contents, in place."""
    if keys is None:
        container[:] = items
    elif type(container) is dict:
        contents = dict(zip(keys, items, strict=True))
        container.clear()
        container.update(contents)
    else:
        for key, value in zip(keys, items, strict=True):
            object.__setattr__(container, key, value)
    return container


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None = None) -> Structure:
    """Append the leaves of `tree` to `leaves`. `is_leaf` picks the containers to leave whole."""
    kind: type = type(tree)
    if not is_container(kind) or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return None
    keys, items = children(tree)
    return kind, keys, keys and exact_key(keys), tuple([flatten(child, leaves, is_leaf) for child in items])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, _, parts = structure
    return assemble(kind, keys, [unflatten(part, leaves) for part in parts])


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Those that `flatten` finds, without the cost of its structure."""
    kind: type = type(tree)
    if not is_container(kind):
        return [tree]
    leaves: list[Any] = []
    _collect((tree,), leaves, is_leaf)
    return leaves


def _collect(items: Iterable[Any], leaves: list[Any], is_leaf: Callable[[Any], bool] | None) -> None:
    for item in items:
        kind: type = type(item)
        if not is_container(kind) or (is_leaf is not None and is_leaf(item)):
            leaves.append(item)
        else:
            _collect(
                item if kind is tuple else item.values() if kind is dict else children(item)[1],
                leaves,
                is_leaf,
            )


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """`tree` with each leaf replaced. A container in which nothing changes stays the same object."""
    kind: type = type(tree)
    if not is_container(kind) or (is_leaf is not None and is_leaf(tree)):
        return function(tree)
    keys, items = children(tree)
    mapped = [map_leaves(function, child, is_leaf) for child in items]
    return tree if same_items(items, mapped) else assemble(kind, keys, mapped)


def same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
