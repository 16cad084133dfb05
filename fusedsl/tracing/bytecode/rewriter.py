"""Replaces each instruction that touches another object by the call of a hook.

A hook is a constant that is subscripted with the instruction's operands, so it needs none of the calling
conventions, which change with each version of Python. A nested function is rewritten when it is called.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from bytecode import BinaryOp, CellVar

from fusedsl.tracing.bytecode import operations as ops
from fusedsl.tracing.bytecode.listing import VERSION, Line, assembled, disassembled
from fusedsl.tracing.bytecode.operations import NO_SELF
from fusedsl.tracing.bytecode.outlining import LOAD_CELL, Written, with_entrances

IS_KNOWN_VERSION = (3, 11) <= VERSION <= (3, 14) and sys.implementation.name == "cpython"
Perform = Callable[[Callable[..., Any], Sequence[Any]], Any]  # an operation and its operands

_AS_THEY_ARE = frozenset(
    [
        "LABEL",
        "NOP",
        "NOT_TAKEN",
        "RESUME",
        "POP_TOP",
        "COPY",
        "SWAP",
        "LOAD_CONST",
        "LOAD_SMALL_INT",
        "LOAD_COMMON_CONSTANT",
        "LOAD_ASSERTION_ERROR",
        "LOAD_BUILD_CLASS",
        "LOAD_FAST",
        "LOAD_FAST_CHECK",
        "LOAD_FAST_AND_CLEAR",
        "STORE_FAST",
        "DELETE_FAST",
        "LOAD_CLOSURE",
        "MAKE_CELL",
        "COPY_FREE_VARS",
        "MAKE_FUNCTION",
        "SET_FUNCTION_ATTRIBUTE",
        "BUILD_TUPLE",
        "BUILD_LIST",
        "BUILD_SLICE",
        "BUILD_CONST_KEY_MAP",
        "LIST_TO_TUPLE",
        "JUMP",
        "JUMP_BACKWARD_NO_INTERRUPT",
        "POP_JUMP_IF_NONE",
        "POP_JUMP_IF_NOT_NONE",
        "FOR_ITER",
        "END_FOR",
        "POP_ITER",
        "RETURN_VALUE",
        "RETURN_CONST",
        "RETURN_GENERATOR",
        "YIELD_VALUE",
        "SEND",
        "END_SEND",
        "CLEANUP_THROW",
        "PUSH_EXC_INFO",
        "POP_EXCEPT",
        "RERAISE",
        "RAISE_VARARGS",
        "CHECK_EXC_MATCH",
        "MATCH_SEQUENCE",
        "MATCH_MAPPING",
        "INTRINSIC_LIST_TO_TUPLE",
        "INTRINSIC_STOPITERATION_ERROR",
    ]
)
# The function, and how many operands it takes from the stack.
_REPLACED: dict[str, tuple[Any, int]] = {
    "UNARY_POSITIVE": (operator.pos, 1),
    "INTRINSIC_UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NOT": (operator.not_, 1),
    "TO_BOOL": (operator.truth, 1),
    "BINARY_SUBSCR": (operator.getitem, 2),
    "GET_ITER": (ops.iterator, 1),
    "GET_YIELD_FROM_ITER": (ops.delegate, 1),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
}
# These stay, once this has been applied to the top of the stack.
_PREPARED = {
    **dict.fromkeys(("UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"), ops.as_iterable),
    **dict.fromkeys(("DICT_UPDATE", "DICT_MERGE"), ops.as_mapping),
    "SET_ADD": ops.as_key,
}
_BUILDERS = {"BUILD_MAP": ops.build_dict, "BUILD_SET": ops.build_set, "BUILD_STRING": ops.build_string}
_OPERATOR_NAMES = {
    **{"AND": "and_", "OR": "or_", "FLOOR_DIVIDE": "floordiv", "TRUE_DIVIDE": "truediv", "POWER": "pow"},
    **{
        "MATRIX_MULTIPLY": "matmul",
        "MULTIPLY": "mul",
        "REMAINDER": "mod",
        "SUBTRACT": "sub",
        "SUBSCR": "getitem",
    },
}
_CONVERSIONS = {1: str, 2: repr, 3: ascii}
_SUBSCRIPT = ("BINARY_SUBSCR",) if VERSION < (3, 14) else ("BINARY_OP", getattr(BinaryOp, "SUBSCR", None))
_UNDER_CALLABLE = [("SWAP", 2)] if VERSION < (3, 13) else []  # where the NULL goes
_AS_CALLABLE = [("LOAD_CONST", NO_SELF), *_UNDER_CALLABLE]
_CALL = [("PUSH_NULL",), *_UNDER_CALLABLE, *[("PRECALL", 0)] * (VERSION < (3, 12)), ("CALL", 0)]
_DISCARD = ("POP_TOP",)


class UnknownInstruction(Exception):
    pass


class Hook:
    __slots__ = ("_arrange", "_operation", "_perform", "_with_globals")

    def __init__(self, perform: Perform, operation: Any, arrange: Any, with_globals: bool) -> None:
        self._perform, self._operation, self._arrange = perform, operation, arrange
        self._with_globals = with_globals

    @property
    def is_enter(self) -> bool:
        return self._operation is ops.enter

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        if self._with_globals:
            operands = sys._getframe(1).f_globals, *operands
        return self._perform(self._operation, self._arrange(operands) if self._arrange else operands)


class Rewriter:
    def __init__(self, perform: Perform) -> None:
        self._perform = perform
        # By id, for equal code objects may come from different files.
        self._made: dict[int, CodeType | None] = {}
        self._ours: set[int] = set()

    def function(self, function: FunctionType) -> FunctionType | None:
        """A copy that calls the hooks, or None if there can be none."""
        if (code := self.code(function.__code__)) is None:
            return None
        copy = FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        return copy

    def code(self, code: CodeType) -> CodeType | None:
        if id(code) not in self._made:
            try:
                made = self._rewritten(code) if IS_KNOWN_VERSION else None
            except UnknownInstruction:
                made = None
            self._made[id(code)] = made
            weakref.finalize(code, self._made.pop, id(code), None).atexit = False
            if made:
                self._ours.add(id(made))
                weakref.finalize(made, self._ours.discard, id(made)).atexit = False
        return self._made[id(code)]

    def has_made(self, code: CodeType) -> bool:
        return id(code) in self._ours

    def _rewritten(self, code: CodeType) -> CodeType:
        header, lines = disassembled(code)
        new: list[Line] = []
        keywords = ()
        for line in with_entrances(code.replace(), lines, self._through):
            name = line.arg.name if line.name.startswith("CALL_INTRINSIC") else line.name
            if line.is_ours or name in _AS_THEY_ARE:
                new.append(line)
            elif name == "KW_NAMES":
                keywords = line.arg
            elif name != "PRECALL":
                new += line.beside(*self._replacement(name, line.arg, keywords))
                keywords = ()
        return assembled(
            header, new, code.co_stacksize + code.co_nlocals + len(code.co_cellvars + code.co_freevars) + 8
        )

    def _through(
        self, operation: Any, count: int, arrange: Any = None, *, with_globals: bool = False
    ) -> Written:
        """`arrange` puts the operands in the function's order, from that on the stack."""
        hook = Hook(self._perform, operation, arrange, with_globals)
        return [("BUILD_TUPLE", count), ("LOAD_CONST", hook), ("SWAP", 2), _SUBSCRIPT]

    def _replacement(self, name: str, arg: Any, keywords: tuple[str, ...]) -> Written:
        through, value_last, swapped = self._through, operator.itemgetter(1, 2, 0), operator.itemgetter(1, 0)
        if name in _REPLACED:
            return through(*_REPLACED[name])
        if name in _PREPARED:
            return [*through(_PREPARED[name], 1), (name, arg)]
        if name in _BUILDERS:
            return through(_BUILDERS[name], arg * (1 + (name == "BUILD_MAP")))
        match name:
            case "PUSH_NULL":
                return [("LOAD_CONST", NO_SELF)]
            case "CALL":
                return [*through(ops.call, arg + 2, partial(_call, keywords)), *_CALL]
            case "CALL_KW":
                return [*through(ops.call, arg + 3, lambda items: _call(items[-1], items[:-1])), *_CALL]
            case "CALL_FUNCTION_EX":
                return [*through(ops.call, 4 if VERSION >= (3, 14) else 3 + (arg & 1), _star_call), *_CALL]
            case "BINARY_OP":
                return through(_binary_operator(BinaryOp(arg).name), 2)
            case "COMPARE_OP":
                test, _, cast = arg.name.partition("_")
                return through(getattr(operator, test.lower()), 2) + (
                    through(operator.truth, 1) if cast else []
                )
            case "IS_OP":
                return through(operator.is_not if arg else operator.is_, 2)
            case "CONTAINS_OP":
                return through(operator.contains, 2, swapped) + ([("UNARY_NOT",)] if arg else [])
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return [*(through(operator.truth, 1) if VERSION < (3, 13) else []), (name, arg)]
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                return [("COPY", 1), *through(operator.truth, 1), (f"POP_{name[:-7]}", arg), _DISCARD]
            case "STORE_SUBSCR":
                return [*through(operator.setitem, 3, value_last), _DISCARD]
            case "DELETE_SUBSCR":
                return [*through(operator.delitem, 2), _DISCARD]
            case "BINARY_SLICE" | "STORE_SLICE":
                return [("BUILD_SLICE", 2), *self._replacement(name.replace("SLICE", "SUBSCR"), None, ())]
            case "LOAD_ATTR" | "LOAD_METHOD":
                is_called, attribute = arg if type(arg) is tuple else (name == "LOAD_METHOD", arg)
                return [("LOAD_CONST", attribute), *through(getattr, 2), *_AS_CALLABLE * is_called]
            case "LOAD_SUPER_ATTR":  # the stack has `super`, the class and the instance
                made = through(ops.call, 3, lambda items: (items[0], items[1:], {}))
                return [*made, *_CALL, *self._replacement("LOAD_ATTR", (arg[0], arg[2]), ())]
            case "STORE_ATTR":
                return [("LOAD_CONST", arg), *through(setattr, 3, value_last), _DISCARD]
            case "DELETE_ATTR":
                return [("LOAD_CONST", arg), *through(delattr, 2), _DISCARD]
            case "LOAD_GLOBAL":
                load = through(ops.load_global, 1, with_globals=True)
                return [("LOAD_CONST", arg[1]), *load, *_AS_CALLABLE * arg[0]]
            case "STORE_GLOBAL":
                store = through(ops.store_global, 2, operator.itemgetter(0, 2, 1), with_globals=True)
                return [("LOAD_CONST", arg), *store, _DISCARD]
            case "DELETE_GLOBAL":
                return [("LOAD_CONST", arg), *through(ops.delete_global, 1, with_globals=True), _DISCARD]
            case "LOAD_DEREF" | "DELETE_DEREF":
                operands = [
                    (LOAD_CELL, arg),
                    ("LOAD_CONST", partial(_unbound, arg.name, type(arg) is CellVar)),
                ]
                is_load = name == "LOAD_DEREF"
                return [
                    *operands,
                    *(through(ops.load_cell, 2) if is_load else [*through(ops.delete_cell, 2), _DISCARD]),
                ]
            case "STORE_DEREF":
                return [(LOAD_CELL, arg), *self._replacement("STORE_ATTR", "cell_contents", ())]
            case "IMPORT_NAME":
                return [("LOAD_CONST", arg), *through(ops.import_name, 3, with_globals=True)]
            case "IMPORT_FROM":
                return [("COPY", 1), ("LOAD_CONST", arg), *through(ops.import_from, 2)]
            case "BEFORE_WITH":
                return [*through(ops.enter, 1), ("UNPACK_SEQUENCE", 2)]
            case "LOAD_SPECIAL" if arg.name in ("ENTER", "EXIT"):
                return [
                    ("LOAD_CONST", f"__{arg.name.lower()}__"),
                    *through(ops.context_method, 2),
                    *_AS_CALLABLE,
                ]
            case "WITH_EXCEPT_START" if VERSION >= (3, 14):  # which needs a true NULL beside `__exit__`
                return [("PUSH_NULL",), ("SWAP", 5), _DISCARD, (name,)]
            case "LIST_APPEND":
                return [("COPY", arg + 1), *through(list.append, 2, swapped), _DISCARD]
            case "SET_UPDATE":
                return [*through(set, 1), (name, arg)]
            case "MAP_ADD":
                return [("SWAP", 2), *through(ops.as_key, 1), ("SWAP", 2), (name, arg)]
            case "CONVERT_VALUE":
                return through(_CONVERSIONS[arg], 1)
            case "FORMAT_VALUE":
                convert = through(_CONVERSIONS[arg & 3], 1) if arg & 3 else []
                return (
                    [("SWAP", 2), *convert, ("SWAP", 2), *through(format, 2)]
                    if arg & 4
                    else convert + through(format, 1)
                )
            case "GET_LEN":
                return [("COPY", 1), *through(len, 1)]
            case "MATCH_KEYS":
                return [("COPY", 2), ("COPY", 2), *through(ops.match_keys, 2)]
            case "MATCH_CLASS":
                return [("LOAD_CONST", arg), *through(ops.match_class, 4)]
            case "WITH_EXCEPT_START":
                return [(name,)]
        raise UnknownInstruction(name)


def _binary_operator(name: str) -> Any:
    plain = name.removeprefix("INPLACE_")
    function = _OPERATOR_NAMES.get(plain, plain.lower())
    return getattr(operator, function if plain == name else f"i{function.rstrip('_')}")


def _call(keywords: tuple[str, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    callee, *args = (item for item in items if item is not NO_SELF)
    split = len(args) - len(keywords)
    return callee, tuple(args[:split]), dict(zip(keywords, args[split:], strict=True))


def _star_call(items: Sequence[Any]) -> tuple[Any, ...]:
    callee, args, *kwargs = (item for item in items if item is not NO_SELF)
    return callee, args, kwargs[0] if kwargs else {}


def _unbound(name: str, is_local: bool) -> Exception:
    kind, error = ("local", UnboundLocalError) if is_local else ("free", NameError)
    return error(f"cannot access {kind} variable {name!r} where it is not associated with a value")
