"""What a function may reach and still have its body skipped on later calls. All else is denied."""

from __future__ import annotations

import builtins
import dis
import enum
import sys
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_VALUES = (bool, int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype, enum.Enum)
_SINGLETONS = (None, ..., NotImplemented, np._NoValue, np.s_, np.index_exp, np.r_, np.c_, np.mgrid, np.ogrid)  # type: ignore[attr-defined]

_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in [
        "abs",
        "all",
        "any",
        "ascii",
        "bin",
        "bool",
        "bytes",
        "callable",
        "chr",
        "complex",
        "dict",
        "divmod",
        "enumerate",
        "filter",
        "float",
        "format",
        "frozenset",
        "getattr",
        "hasattr",
        "hex",
        "int",
        "isinstance",
        "issubclass",
        "iter",
        "len",
        "list",
        "map",
        "max",
        "min",
        "next",
        "object",
        "oct",
        "ord",
        "pow",
        "range",
        "repr",
        "reversed",
        "round",
        "set",
        "slice",
        "sorted",
        "str",
        "sum",
        "tuple",
        "type",
        "zip",
    ]
)
_PURE_MODULES = (
    "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "numbers", "typing",
    "collections", "collections.abc", "copy", "dataclasses", "fractions", "types",
)  # fmt: skip
_IMPURE_NUMPY = (
    "load", "save", "from", "genfromtxt", "memmap", "open_memmap", "set", "get", "info", "show_", "test",
    "printoptions", "array2string", "array_repr", "array_str", "datetime", "DataSource", "vectorize",
)  # fmt: skip
_LIBRARIES = ("numpy", "scipy", "fusedsl", "numba", "cupy", "torch", "jax", "pandas", "ml_dtypes")
_HARMLESS_DUNDERS = (
    "__init__",
    "__new__",
    "__repr__",
    "__str__",
    "__post_init__",
    "__call__",
    "__annotate_func__",
)


class Inlined:
    """A callable that a trace replaces with the function that it wraps."""

    __wrapped__: Any


def is_value(value: Any) -> bool:
    """It never changes, and equal ones of one type act alike."""
    return isinstance(value, _VALUES) or (isinstance(value, np.generic) and value.dtype.name == "bfloat16")


def is_constant(value: Any) -> bool:
    """It never changes, and calling it has no effect but through its arguments."""
    if type(value) in (object, np.ufunc, np.finfo, np.iinfo) or any(value is each for each in _SINGLETONS):
        return type(value) is not np.ufunc or not value.__name__.endswith("(vectorized)")
    if type(getattr(value, "__self__", None)) is np.ufunc:
        return is_constant(value.__self__)
    if isinstance(value, type) and issubclass(value, np.generic | BaseException | enum.Enum):
        return True
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if (
        not callable(value)
        or not isinstance(module, str)
        or getattr(sys.modules.get(module), name, None) is not value
    ):
        return module == "typing"
    if module == "builtins":
        return value in _PURE_BUILTINS
    if module.partition(".")[0] == "numpy":
        return not module.startswith(("numpy.random", "numpy.testing")) and not name.startswith(_IMPURE_NUMPY)
    return module in _PURE_MODULES


def is_library(module: Any) -> bool:
    """Code there runs as it is: it looks at more of its arguments than a stand-in can show."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _own_members(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__[:-1])
        if base is not tuple
        for name, member in vars(base).items()
    }


def _is_users_code(member: Any) -> bool:
    function = getattr(member, "__wrapped__", member)
    if isinstance(function, FunctionType):
        return not function.__code__.co_filename.startswith("<string>") and not is_library(
            function.__globals__.get("__name__")
        )
    return isinstance(member, property)


def is_record(kind: type) -> bool:
    """A dataclass or named tuple whose instances run none of the user's code."""
    return not any(map(_is_users_code, _own_members(kind).values()))


def class_values(kind: type) -> list[str]:
    """The names of a record's class attributes, but for its fields' descriptors and its methods."""
    members = _own_members(kind).items()
    return [name for name, member in members if not name.startswith("_") and not hasattr(member, "__get__")]


def is_plain_instance(value: Any) -> bool:
    """Its attributes are all there is to it, so reads of them can be watched."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if (
        type(kind).__name__ not in ("type", "ABCMeta")
        or kind.__new__ is not object.__new__
        or is_library(kind.__module__)
    ):
        return False
    special = (
        member
        for name, member in _own_members(kind).items()
        if name.startswith("__") and name not in _HARMLESS_DUNDERS
    )
    return not any(map(_is_users_code, special))


def is_plain_attribute(member: Any) -> bool:
    """Whether looking it up on an instance runs no code but a method's binding."""
    descriptors = (FunctionType, MemberDescriptorType, staticmethod, classmethod, Inlined)
    return isinstance(member, descriptors) or not hasattr(type(member), "__get__")


class Scan(NamedTuple):
    stored_globals: frozenset[str]
    stored_cells: frozenset[str]
    sees_namespace: bool  # it reads its globals in a way that cannot be watched
    compares_identity: bool

    @property
    def can_be_copied(self) -> bool:
        return not (self.stored_globals or self.stored_cells or self.sees_namespace)


@lru_cache(maxsize=1024)
def scan(code: CodeType) -> Scan:
    """What the bytecode of a function, and of those defined inside it, does besides reading."""
    instructions = list(dis.get_instructions(code))
    inner = [scan(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in opnames)

    cells = names("STORE_DEREF", "DELETE_DEREF").union(*(each.stored_cells for each in inner))
    pairs = zip(instructions, instructions[1:], strict=False)  # noqa: RUF007
    return Scan(
        names("STORE_GLOBAL", "DELETE_GLOBAL").union(*(each.stored_globals for each in inner)),
        cells & frozenset(code.co_freevars),
        bool(names("LOAD_NAME", "LOAD_BUILD_CLASS") or names("LOAD_GLOBAL") & {"globals", "eval", "exec"})
        or any(each.sees_namespace for each in inner),
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in pairs)
        or any(each.compares_identity for each in inner),
    )


@lru_cache(maxsize=1024)
def calls_of_globals(code: CodeType) -> frozenset[int]:
    """The offsets at which a global is loaded only to be called."""
    instructions = list(dis.get_instructions(code))
    pairs = zip(instructions, instructions[1:], strict=False)  # noqa: RUF007
    return frozenset(
        a.offset
        for a, b in pairs
        if a.opname == "LOAD_GLOBAL" and (a.arg or 0) & 1 and b.opname != "LOAD_ATTR"
    )
