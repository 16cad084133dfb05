"""The one node type, and the graph that numbers its values."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusedsl.graph.dtypes import DType
from fusedsl.graph.symbolic import Expr, Shape
from fusedsl.graph.views import along
from fusedsl.support.trees import Structure

VIEWS = ("view", "reshape")
MOVES = (*VIEWS, "copy", "update", "concatenate", "gather")
CUT = "cut"  # the attr of a copy at which the user asked for a cut
REUSED = "reused"  # and of one whose every element a contraction reads many times
SOURCES = ("input", "constant", "scalar", "iota")


@dataclass(slots=True, eq=False, repr=False)  # nothing changes one, and `frozen` would triple its cost
class Node:
    """An array's value. Elementwise primitives broadcast their operands, as in NumPy.

    A reduction or scan has its axes in `attr`, and a reduction drops them. A scatter is a vector of
    its bins. The other ops are:

    input        the program's input number attr[0], after attr[1] writes to its memory
    constant     0-d; `attr` is the number's repr
    scalar       0-d; `attr` is an expression that the host evaluates
    iota         0, 1, 2... as int64
    view         args[0] through the index map `attr`
    reshape      args[0] in C order
    copy         args[0] again; `attr` keeps copies apart
    update       args[0], with args[1] in place of what the index map `attr` selects
    concatenate  along axis `attr`
    gather       args[0], with its leading axes indexed by args[1:], which are in bounds
    checked      args[0]; if args[1] holds anywhere, the call raises attr = (type, message)
    complex      from two parts
    part         the real (`attr` 0) or imaginary (1) part
    library      the result of the LibraryCall `attr`
    """

    id: int  # larger than any operand's
    op: str
    args: tuple[Node, ...]
    attr: Any
    shape: Shape
    dtype: DType
    device: str | None  # None: it can be made wherever it is needed

    @property
    def viewed(self) -> Node:
        """The array that it is a view of, or else itself."""
        node = self
        while node.op == "view":
            node = node.args[0]
        return node


class LibraryCall(NamedTuple):
    """A call of NumPy's own function, between fused segments."""

    function: Any
    structure: Structure  # of (args, kwargs)
    leaves: tuple[Any, ...]  # nodes, symbolic numbers and plain values


class Meaning(NamedTuple):
    """What to differentiate in place of the formula that computes a node.

    A formula may pick a special value at one point, or overflow on the way to a finite result. Its value
    is then right and its derivative is not. The op needs a gradient rule, and need not be a primitive.
    """

    op: str
    args: tuple[Node, ...]
    attr: Any = None


@dataclass(eq=False)
class Operation:
    """One of the user's array calls."""

    index: int
    name: str
    location: str  # "file:line"
    variable: str = ""  # what the user assigned its result to
    call: LibraryCall | None = None  # how NumPy would run it, where it need not be fused
    results: tuple[Node | None, ...] = ()  # of `call`; None for one that an earlier operation made
    if_alone: str = ""  # why `call` should run, if nothing would fuse with it
    may_fail: bool = False  # for some data. All writes to inputs in its piece come after it

    @property
    def library_results(self) -> list[Node]:
        return [node for node in self.results if node and node.op == "library"]


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    origins: list[Operation | None] = field(default_factory=list)  # by node id
    recording: Operation | None = None
    names: dict[Expr, str] = field(default_factory=dict)  # what the user calls some of its numbers
    divisors: dict[Node, Node] = field(default_factory=dict)  # of its integer remainders, to bound them
    meanings: dict[Node, Meaning] = field(default_factory=dict)
    _numbered: dict[Hashable, Node] = field(default_factory=dict)

    @property
    def operations(self) -> list[Operation]:
        return list(filter(None, dict.fromkeys(self.origins)))

    def add(
        self, op: str, args: tuple[Node, ...], shape: Shape, dtype: DType, attr: Any, device: str | None
    ) -> Node:
        """The node with these fields: an old one, if this value was computed before."""
        # A library call is never shared: its plain arguments might be equal and yet differ.
        key = op, args, shape, dtype, len(self.nodes) if op == "library" else attr, device
        node = self._numbered.get(key)
        if node is None:
            node = self._numbered[key] = self._append(op, args, attr, shape, dtype, device)
        return node

    def _append(self, *fields: Any) -> Node:
        self.nodes.append(node := Node(len(self.nodes), *fields))
        self.origins.append(self.recording)
        return node

    def alias(self, node: Node, meaning: Meaning | None = None) -> Node:
        """The same values as a node of their own, which a gradient can tell apart. It costs no copy."""
        whole = tuple(map(along, range(len(node.shape))))
        alias = self._append("view", (node,), whole, node.shape, node.dtype, node.device)
        if meaning:
            self.meanings[alias] = meaning
        return alias

    def copy(self, node: Node) -> Node:
        return self.add("copy", (node,), node.shape, node.dtype, len(self.nodes), node.device)
