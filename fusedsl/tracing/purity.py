"""What a function may reach and still have its body skipped on later calls. All else is denied."""

from __future__ import annotations

import abc
import builtins
import dis
import enum
import inspect
import itertools
import sys
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, Generic, NamedTuple

import numpy as np

from fusedsl.support.keys import Interned
from fusedsl.tracing.cut import cut
from fusedsl.tracing.rules.special import name_in_scipy

_GRADIENTS = ("fusedsl.api.gradients", "fusedsl.tracing.gradients")
NO_VALUE = vars(np)["_NoValue"]  # how NumPy marks an argument that was left out
_VALUES = (bool, int, float, complex, str, bytes, range, np.number, np.bool_)
_SINGLETONS = (None, ..., NotImplemented, NO_VALUE, np.s_, np.index_exp, np.r_, np.c_, np.mgrid, np.ogrid)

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
_LIBRARIES = ("numpy", "scipy", "fusedsl", "numba", "cupy", "torch", "jax", "pandas", "dask", "ml_dtypes")
_HARMLESS_DUNDERS = (
    "__init__",
    "__new__",
    "__repr__",
    "__str__",
    "__post_init__",
    "__call__",
    "__annotate_func__",
)

_IS_IMMUTABLE = 1 << 8  # the type flag of classes written in C
_COMPILED_METHODS = (type(object.__init__), type(object.__reduce__))
_BOOKKEEPING = ("_fields", "_field_defaults", "_abc_impl")


class Inlined:
    """A callable that a trace replaces with the function that it wraps."""

    __wrapped__: Any


def is_value(value: Any) -> bool:
    """It never changes, and equal ones of one type act alike."""
    if isinstance(value, _VALUES) and value.__class__.__flags__ & _IS_IMMUTABLE:  # a subclass may hold more
        return True
    is_bfloat = isinstance(value, np.generic) and value.dtype.name == "bfloat16"
    return is_bfloat or isinstance(value, np.dtype | enum.Enum | Interned)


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
    return (
        module in _PURE_MODULES
        or value is cut
        or module.startswith(_GRADIENTS)
        or name_in_scipy(value) is not None
    )


def is_library(module: Any) -> bool:
    """Code there runs as it is: it looks at more of its arguments than a stand-in can show."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    return package in _LIBRARIES or package in sys.stdlib_module_names


def runs_users_code(function: FunctionType) -> bool:
    """It is the user's, or a library's decorator around something that is."""
    spaces = (getattr(each, "__globals__", None) for each in (function, inspect.unwrap(function)))
    return any(space is not None and not is_library(space.get("__name__")) for space in spaces)


def needs_real_arrays(value: Any) -> bool:
    """A compiled or library callable, which may not take a proxy for an array."""
    if not callable(value) or _is_users_code(type(value).__call__):
        return False
    module = getattr(value, "__module__", None) or type(value).__module__
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package in sys.stdlib_module_names:  # of these, some look at their caller's frame
        is_compiled = type(value) is type(len) or package == "ctypes" or module == "json"
        return is_compiled and package not in ("builtins", "sys", "_warnings")
    return package != "fusedsl" and (is_library(package) or not isinstance(value, type))


def is_users_class(kind: type) -> bool:
    """It runs no code but what its members show."""
    bases = [base for base in kind.__mro__ if base not in (object, tuple, abc.ABC, Generic)]
    is_compiled = any(
        base.__flags__ & _IS_IMMUTABLE
        or any(type(member) in _COMPILED_METHODS for member in vars(base).values())
        for base in bases
    )
    return (
        type(kind) in (type, abc.ABCMeta)
        and not is_compiled
        and not any(is_library(base.__module__) for base in bases)
    )


def _own_members(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__[:-1])
        if base is not tuple
        for name, member in vars(base).items()
    }


def functions_of(member: Any) -> list[FunctionType]:
    """The Python functions that a class's member runs."""
    if isinstance(member, property):
        return [each for each in (member.fget, member.fset, member.fdel) if isinstance(each, FunctionType)]
    function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else member
    return [function] if isinstance(function, FunctionType) else []


def _is_users_code(member: Any) -> bool:
    """Not what `dataclass` and `namedtuple` generate, which has no file."""
    return any(
        each.__code__.co_filename != "<string>" and not is_library(each.__globals__.get("__name__"))
        for each in functions_of(member)
    )


def user_functions(kind: type) -> list[str]:
    return [
        name
        for name, member in _own_members(kind).items()
        if _is_users_code(member) and "annotate" not in name
    ]


def user_members(kind: type) -> dict[str, Any]:
    """The methods and class attributes that the user wrote."""
    members, functions = _own_members(kind), user_functions(kind)
    if issubclass(kind, enum.Enum):  # its other members are fixed
        return {name: members[name] for name in functions}
    return {
        name: member
        for name, member in members.items()
        if name in functions or not (name.startswith("__") or name in _BOOKKEEPING or _is_plumbing(member))
    }


def _is_plumbing(member: Any) -> bool:
    return bool(functions_of(member)) or type(member).__name__ in ("member_descriptor", "_tuplegetter")


def is_plain_instance(value: Any) -> bool:
    """Its attributes are all there is to it, so reads of them can be watched."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if not is_users_class(kind) or issubclass(kind, tuple) or "__new__" in _own_members(kind):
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
    loaded_globals: frozenset[str]  # an import counts as "__import__"
    names: frozenset[str]  # of globals and attributes, with the strings that `getattr` might take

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

    def with_inner(own: frozenset[str], field: str) -> frozenset[str]:
        return own.union(*(getattr(each, field) for each in inner))

    loaded = names("LOAD_GLOBAL") | ({"__import__"} if names("IMPORT_NAME") else set())
    sees_namespace = names("LOAD_NAME", "LOAD_BUILD_CLASS") or loaded & {"globals", "eval", "exec"}
    tests = (b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(instructions))
    return Scan(
        with_inner(names("STORE_GLOBAL", "DELETE_GLOBAL"), "stored_globals"),
        with_inner(names("STORE_DEREF", "DELETE_DEREF"), "stored_cells") & frozenset(code.co_freevars),
        bool(sees_namespace) or any(each.sees_namespace for each in inner),
        any(tests) or any(each.compares_identity for each in inner),
        with_inner(loaded, "loaded_globals"),
        with_inner(
            frozenset([*code.co_names, *(each for each in code.co_consts if type(each) is str)]), "names"
        ),
    )


def cells_assigned_by(function: FunctionType) -> list[CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in cells if name in scan(function.__code__).stored_cells]


@lru_cache(maxsize=1024)
def uses(code: CodeType) -> dict[int, str]:
    """By the offset of a load: "()" if its value is only called, or the name of the attribute read of it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # Each Python version marks calls in its own way, but in all a call starts where its callable does.
    calls = {_start(each) for each in instructions if each.opname.startswith("CALL")} - {None}
    found: dict[int, str] = {}
    for load, following in itertools.pairwise(instructions):
        offsets = range(load.offset, following.offset, 2)  # a frame may point into its inline cache
        if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found |= dict.fromkeys(offsets, following.argval)
        elif _start(load) in calls:
            found |= dict.fromkeys(offsets, "()")
    return found


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
