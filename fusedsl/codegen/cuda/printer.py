"""Prints a kernel's text: names, indentation, and expressions folded to a readable length."""

from __future__ import annotations

import builtins
import keyword
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusedsl.codegen.cuda import vocabulary
from fusedsl.codegen.cuda.spelling import ATOM, Spelling, literal, spell

INDENT = "    "
WIDTH = 110
MAX_FOLDED = 56  # characters; a longer expression gets a line of its own

# The variables that kernels use under these very names. All others come from `Printer.fresh`.
_FIXED_NAMES = """thread block member slot row live part start end left step lane column level group
    cached skew rows row_length row_blocks parts span cache_slots part_stride"""
_RESERVED = frozenset((*_FIXED_NAMES.split(), *keyword.kwlist, *vocabulary.NAMES, *vars(builtins)))


@dataclass(eq=False)
class Term:
    """An expression. It has `text` once it is printed, or from the start if it is a plain reference."""

    dtype: str
    spelling: Spelling
    operands: tuple[Term, ...] = ()
    name: str = ""  # asks for a variable of its own
    text: str = ""
    binds: int = ATOM
    uses: int = 0


Assignment = tuple[Sequence[str], Sequence[Term]]


class Printer:
    """Terms and assignments wait until the next plain line, by when their uses are known."""

    def __init__(self, fastmath: bool) -> None:
        self._fastmath = fastmath
        self._lines: list[str] = []
        self._depth = 1
        self._taken = set(_RESERVED)
        self._waiting: list[Term | Assignment] = []
        self._temporaries = 0
        self._optional: list[tuple[str, str]] = []  # a name, and the line that defines it

    def fresh(self, wish: str) -> str:
        stem = wish.strip("_")
        stem = stem if stem.isidentifier() else f"v{stem}"
        name, count = stem, 1
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def line(self, text: str = "") -> None:
        self.flush()
        self._write(text)

    def define(self, name: str, text: str) -> None:
        """An assignment that is left out if nothing reads it."""
        self.flush()
        self._lines.append(f"{INDENT * self._depth}{name} = {text}")
        self._optional.append((name, self._lines[-1]))

    def paragraph(self, comment: str) -> None:
        self.flush()
        if self._lines and not self._lines[-1].endswith(":"):
            self._write("")
        self._write(f"# {comment}")

    @contextmanager
    def under(self, header: str | None) -> Iterator[None]:
        """A compound statement, or with None just its body."""
        if header:
            self.line(f"{header}:")
        self._depth += bool(header)
        yield
        self.flush()
        if header and self._lines[-1] == f"{INDENT * (self._depth - 1)}{header}:":
            self._lines.pop()
        self._depth -= bool(header)

    def reference(self, text: str, dtype: str, binds: int = ATOM) -> Term:
        return Term(dtype, Spelling(text), text=text, binds=binds)

    def constant(self, number: bool | int | float, dtype: str) -> Term:
        return self.reference(literal(number, dtype), dtype)

    def apply(self, op: str, dtype: str, *operands: Term) -> Term:
        return self.term(spell(op, dtype, operands[0].dtype, len(operands), self._fastmath), dtype, *operands)

    def term(self, spelling: Spelling, dtype: str, *operands: Term, name: str = "") -> Term:
        term = Term(dtype, spelling, operands, name)
        self._waiting.append(term)
        return term

    def assign(self, targets: Sequence[str], terms: Sequence[Term]) -> None:
        """All at once, as in `a, b = b, a`."""
        self._waiting.append((targets, terms))

    def statement(self, spelling: Spelling, *operands: Term) -> None:
        """A call that is made for its effect."""
        self._waiting.append(((), [self.term(spelling, "", *operands)]))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for item in reversed(waiting):
            if not isinstance(item, Term):
                for term in item[1]:
                    term.uses += 1
            elif item.uses or item.name:
                for at, operand in enumerate(item.operands):
                    operand.uses += item.spelling.template.count(f"{{{at}}}")
        for item, following in zip(waiting, [*waiting[1:], None], strict=False):
            if not isinstance(item, Term):
                self._write_assignment(*item)
            elif item.uses or item.name:
                self._settle(item, last=isinstance(following, tuple) and item in following[1])

    def _settle(self, term: Term, last: bool) -> None:
        """`last` says that the term goes straight into the next assignment."""
        needs = (*term.spelling.needs, *[0] * len(term.operands))
        texts = [
            f"({x.text})" if x.binds < need else x.text for x, need in zip(term.operands, needs, strict=False)
        ]
        term.text, term.binds = term.spelling.template.format(*texts), term.spelling.binds
        if term.name or term.uses > 1 or (len(term.text) > MAX_FOLDED and not last):
            self._temporaries += not term.name
            name = term.name or self.fresh(f"t{self._temporaries}")
            self._write(f"{name} = {term.text}")
            term.text, term.binds = name, ATOM

    def _write_assignment(self, targets: Sequence[str], terms: Sequence[Term]) -> None:
        if not targets:
            self._write(terms[0].text)
            return
        pairs = [
            (target, term.text) for target, term in zip(targets, terms, strict=True) if target != term.text
        ]
        if _reads_earlier(pairs):
            pairs.reverse()
        if _reads_earlier(pairs):
            pairs = [(", ".join(target for target, _ in pairs), ", ".join(text for _, text in pairs))]
        for target, text in pairs:
            self._write(f"{target} = {text}")

    def _write(self, text: str) -> None:
        margin = INDENT * self._depth
        target, equals, value = text.partition(" = ")
        if len(margin + text) <= WIDTH or text.endswith(":") or "#" in text:
            self._lines.append(margin + text if text else "")
        elif equals:
            self._lines += [f"{margin}{target} = (", margin + INDENT + value, f"{margin})"]
        else:
            function, _, arguments = text.partition("(")
            self._lines += [f"{margin}{function}(", margin + INDENT + arguments[:-1], f"{margin})"]

    def module(self, name: str, parameters: Sequence[str], summary: str) -> str:
        self.flush()
        for defined, line in reversed(self._optional):
            others = [each for each in self._lines if each != line]
            if not re.search(rf"\b{defined}\b", re.sub("#.*", "", "\n".join(others))):
                self._lines = others
        code = "\n".join(self._lines)
        used = sorted(vocabulary.NAMES.intersection(re.findall(r"\w+", re.sub("#.*", "", code))))
        imports = _listing("from fusedsl.codegen.cuda.primitives import (", used, ")")
        return (
            f'{imports}\n\n\n{_listing(f"def {name}(", parameters, "):")}\n{INDENT}"""{summary}"""\n{code}\n'
        )


def _reads_earlier(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether, done in order, an assignment would read what one before it has changed."""
    targets = [re.compile(rf"\b{re.escape(target)}(?!\w)") for target, _ in pairs]
    return any(target.search(text) for at, (_, text) in enumerate(pairs) for target in targets[:at])


def _listing(opening: str, names: Sequence[str], closing: str) -> str:
    joined = ", ".join(names)
    if len(opening + joined + closing) <= WIDTH:
        return opening + joined + closing
    wrapped = textwrap.fill(f"{joined},", WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)
    return f"{opening}\n{wrapped}\n{closing}"
