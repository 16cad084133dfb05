"""One thread's share of a tile: first all its loads, then the arithmetic and the stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from fusedsl.codegen.cuda.cheaper import cheaper_term
from fusedsl.codegen.cuda.kernel import Kernel, times
from fusedsl.codegen.cuda.printer import Term
from fusedsl.codegen.cuda.spelling import ATOM, COMPARISON, Spelling, storage_type
from fusedsl.graph.primitives import HALVES, ITEMSIZE, SCANS
from fusedsl.schedule.cuda.survey import VECTOR_BYTES
from fusedsl.schedule.loops.nest import LOADS, Store, ancestors

# What to call a kept value that the user has not named.
_NOUNS = {"add": "total", "subtract": "difference", "multiply": "product", "divide": "ratio", "sqrt": "root"}


@dataclass
class Tile:
    """`steps` vectors of `lanes` elements. The code runs with `step` and `lane` as loop variables."""

    kernel: Kernel
    steps: int
    lanes: int
    lane_axis: int
    position: Callable[[int], str]  # of an access, at the first lane of this step
    locate: Callable[[], None] = lambda: None  # prints what `position` relies on
    guard: str | None = None  # whether this step is in bounds
    whole: str | None = None  # whether all its lanes are, if a vector may be partial
    lane_guard: str | None = None  # and then whether this lane is
    is_single: bool = False  # one element, which plain variables can hold
    pointers: dict[int, str] = field(default_factory=dict)  # for accesses that count from the tile

    @property
    def step_slot(self) -> str:
        return times("step", self.lanes) if self.steps > 1 else "0"

    @property
    def slot(self) -> str:
        """This point's index in an array of the whole tile."""
        if self.lanes == 1:
            return self.step_slot
        return f"{self.step_slot} + lane" if self.steps > 1 else "lane"

    def step_loop(self) -> AbstractContextManager[None]:
        return self.kernel.under(f"for step in unrolled({self.steps})" if self.steps > 1 else None)

    def lane_loop(self) -> AbstractContextManager[None]:
        return self.kernel.under(f"for lane in unrolled({self.lanes})" if self.lanes > 1 else None)

    @contextmanager
    def in_bounds(self, addressed: bool = True) -> Iterator[None]:
        with self.kernel.under(self.guard and f"if {self.guard}"):
            if addressed:
                self.locate()
            yield

    @contextmanager
    def each_lane(self) -> Iterator[None]:
        with self.lane_loop(), self.kernel.under(self.lane_guard and f"if {self.lane_guard}"):
            yield

    def array(self, access: int) -> str:
        """What `position` counts from."""
        return self.pointers.get(access) or self.kernel.array(access)

    def _lane_stride(self, access: int) -> str:
        return self.kernel.stride(access, self.lane_axis) if self.lanes > 1 else "0"

    def lane_position(self, access: int) -> str:
        stride = self._lane_stride(access)
        return self.position(access) + ("" if stride == "0" else f" + {times('lane', stride)}")

    def _whole_or_partial(
        self, items: Sequence[int], as_vector: Callable[[int], None], by_lane: Callable[[int], None]
    ) -> None:
        """Print vector accesses, and the same lane by lane for a vector that the row starts or ends in."""
        kernel = self.kernel
        with kernel.under(self.whole and f"if {self.whole}"):
            for item in items:
                as_vector(item)
        if self.whole and items:
            with kernel.under("else"), self.each_lane():
                for item in items:
                    by_lane(item)

    def _scalar_load(self, access: int, position: str) -> str:
        array = self.array(access)
        return f"{array}[{position}]" if self.kernel.is_written(access) else f"load({array}, {position})"

    def early_loads(self, needed: Sequence[int]) -> list[int]:
        """The loads among `needed` whose address and mask wait for no scan and no other load."""
        values, waiting = self.kernel.body.values, set[int]()
        early = []
        for at in needed:
            blocked = not waiting.isdisjoint(values[at].args)
            if values[at].op in LOADS and not blocked:
                early.append(at)
            if blocked or values[at].op in LOADS or values[at].op in SCANS:
                waiting.add(at)
        return early

    def load(self, loads: Sequence[int], whole: Iterable[int] = ()) -> dict[int, str]:
        """Fetch `loads` into registers. Those in `whole` get a slot per lane, even if broadcast."""
        kernel, values = self.kernel, self.kernel.body.values
        if self.is_single or not loads:
            return {}
        plain = [at for at in loads if values[at].op == "load"]
        vectors = [at for at in loads if self.is_vector(values[at].attr)]
        once = [at for at in plain if self._lane_stride(values[at].attr) == "0" and at not in whole]
        arrays, slots = {}, {}
        for at in loads:
            count = self.steps * (1 if at in once else self.lanes)
            arrays[at] = kernel.declare(f"{kernel.array(values[at].attr)}_tile", values[at].dtype, count)
            slots[at] = f"{arrays[at]}[{self.slot if at not in once else 'step' if self.steps > 1 else 0}]"

        def by_lane(at: int) -> None:
            if at in plain:
                kernel.line(
                    f"{slots[at]} = {self._scalar_load(values[at].attr, self.lane_position(values[at].attr))}"
                )
            else:
                kernel.assign([slots[at]], [self.as_stored(self.compute([at])[at])])

        def as_vector(at: int) -> None:
            access, args = values[at].attr, values[at].args
            position, place = self.position(access), f"{arrays[at]}, {self.step_slot}, {self.lanes}"
            if at in plain:
                function = "read_vector" if kernel.is_written(access) else "load_vector"
                kernel.line(f"{function}({self.array(access)}, {position}, {place})")
                return
            kernel.define("lane", "0")  # whose mask and displacement hold for the whole vector
            terms = self.compute(args)
            call = (
                f"load_vector_if({{0}}, {self.array(access)}, {position}{' + {1}' * len(args[1:])}, {place})"
            )
            kernel.statement(Spelling(call, needs=(0, ATOM)), *(terms[arg] for arg in args))

        with self.step_loop(), self.in_bounds():
            self._whole_or_partial(vectors, as_vector, by_lane)
            for at in once:
                by_lane(at)
            with self.each_lane():
                for at in loads:
                    if at not in vectors and at not in once:
                        by_lane(at)
        for at in loads:
            kernel.know_stored(at, slots[at])
        return arrays

    def is_vector(self, access: int) -> bool:
        return self.kernel.patterns[access].vectorised and self._lane_stride(access) == "1"

    def copy_vector(self, shared: str, position: str, array: str, dtype: str, saving: bool) -> None:
        """Move this step's vector between `array` and shared memory."""
        if self.lanes > 1 and self.lanes * ITEMSIZE[dtype] <= VECTOR_BYTES:
            function = "store_vector" if saving else "read_vector"
            self.kernel.line(f"{function}({shared}, {position}, {array}, {self.step_slot}, {self.lanes})")
            return
        sides = [f"{shared}[{position}{' + lane' if self.lanes > 1 else ''}]", f"{array}[{self.slot}]"]
        with self.lane_loop():
            self.kernel.line(" = ".join(sides if saving else reversed(sides)))

    def compute(self, roots: Iterable[int]) -> dict[int, Term]:
        """Terms for `roots` at this point, and for all that they need."""
        kernel, roots = self.kernel, list(roots)
        values = kernel.body.values
        needed = ancestors(kernel.body, roots, kernel.known)
        terms: dict[int, Term] = {}
        for at in (*roots, *(arg for user in needed for arg in values[user].args)):
            if at in kernel.known:
                text, binds = kernel.known[at]
                terms[at] = kernel.reference(text, values[at].dtype, binds)
        for at in needed:
            terms[at] = self._term(at, terms)
        return terms

    def _term(self, at: int, terms: Mapping[int, Term]) -> Term:
        kernel = self.kernel
        value = kernel.body.values[at]
        operands = [terms[arg] for arg in value.args]
        if value.op == "index":
            is_steady = kernel.patterns[value.attr].vectorised and kernel.body.accesses[value.attr] is None
            position = self.position(value.attr) if is_steady else self.lane_position(value.attr)
            is_typed = position.startswith(f"{value.dtype}(") and position.endswith(")")
            return kernel.term(Spelling(position if is_typed else f"{value.dtype}({position})"), value.dtype)
        if value.op not in LOADS:
            term = cheaper_term(kernel, value, terms) or kernel.apply(value.op, value.dtype, *operands)
            # A half takes the name of its widened form, which later arithmetic may not need.
            named = operands[0] if operands[0].dtype in HALVES and not operands[0].text else term
            named.name = named.name or (value.name and kernel.named(at, value.name))
            return term
        array, position = self.array(value.attr), self.lane_position(value.attr)
        if value.op == "load":
            text = self._scalar_load(value.attr, position)
        else:
            text = f"load_if({{0}}, {array}, {position}{' + {1}' if value.op == 'gather' else ''})"
        spelling = Spelling(f"{text} != 0", COMPARISON) if value.dtype == "bool" else Spelling(text)
        # A load has a line of its own, so that it cannot drift past a store to the same place.
        name = kernel.named(at, value.name or f"{kernel.array(value.attr)}_value")
        return kernel.term(spelling._replace(needs=(0, ATOM)), value.dtype, *operands, name=name)

    def as_stored(self, term: Term) -> Term:
        return self.kernel.apply("cast", storage_type("bool"), term) if term.dtype == "bool" else term

    @contextmanager
    def points(
        self, roots: Sequence[int], stores: Sequence[Store], prepare: Callable[[], None] = lambda: None
    ) -> Iterator[dict[int, Term]]:
        """At each lane of a step: `prepare`, compute `roots`, let the caller use them, and store."""
        kernel, values = self.kernel, self.kernel.body.values
        outgoing = {
            store: kernel.declare(
                f"{kernel.array(store.access)}_vector", values[store.value].dtype, self.lanes
            )
            for store in stores
            if store.level not in ("flag", "bins") and self.is_vector(store.access)
        }
        with self.each_lane():
            prepare()
            terms = self.compute([*roots, *(store.value for store in stores)])
            yield terms
            flags = []
            for store in stores:
                if store.level == "flag":
                    flags.append((kernel.named(store, "failed"), store.access))
                    kernel.assign([flags[-1][0]], [terms[store.value]])
                elif store.level == "bins":
                    self._scatter(store, terms)
                else:
                    target = f"{outgoing[store]}[lane]" if store in outgoing else self._element(store.access)
                    kernel.assign([target], [self.as_stored(terms[store.value])])
            for condition, access in flags:
                with kernel.under(f"if {condition}"):
                    kernel.line(
                        f"{kernel.array(access)}[{kernel.narrowed(kernel.origin(access))}] = int32(1)"
                    )
        self.store_vectors({store.access: array for store, array in outgoing.items()}, "0")

    def _scatter(self, store: Store, terms: Mapping[int, Term]) -> None:
        kernel, value = self.kernel, self.kernel.body.values[store.value]
        shared = kernel.staged.get(store.access)
        function = f"{value.op}_in_halves" if shared and value.op == "scatter_sum" else value.op
        call = Spelling(f"{function}({shared or kernel.array(store.access)}, {{0}}, {{1}})")
        kernel.statement(call, *(terms[arg] for arg in value.args))

    def _element(self, access: int) -> str:
        return f"{self.array(access)}[{self.lane_position(access)}]"

    def store_vectors(self, arrays: dict[int, str], first: str) -> None:
        """Write each of `arrays`, from slot `first` on, through its access."""
        lane = first if self.lanes == 1 else "lane" if first == "0" else f"{first} + lane"

        def by_lane(access: int) -> None:
            self.kernel.line(f"{self._element(access)} = {arrays[access]}[{lane}]")

        def as_vector(access: int) -> None:
            target = f"{self.array(access)}, {self.position(access)}"
            self.kernel.line(f"store_vector({target}, {arrays[access]}, {first}, {self.lanes})")

        self._whole_or_partial([access for access in arrays if self.is_vector(access)], as_vector, by_lane)
        with self.each_lane():
            for access in arrays:
                if not self.is_vector(access):
                    by_lane(access)

    def hold(self, values: Iterable[int]) -> dict[int, str]:
        """Declare places that keep `values` for later code; `keep` fills them."""
        kernel, places = self.kernel, {}
        for at in values:
            value = kernel.body.values[at]
            noun = _NOUNS.get(value.op, "holds" if value.dtype == "bool" else "value")
            noun = f"{kernel.array(value.attr)}_value" if value.op in LOADS else noun
            if self.is_single:
                places[at] = kernel.named(at, value.name or noun)
            else:
                array = kernel.declare(f"{value.name or noun}_tile", value.dtype, self.steps * self.lanes)
                places[at] = f"{array}[{self.slot}]"
        return places

    def keep(self, places: dict[int, str], terms: dict[int, Term]) -> None:
        for at, place in places.items():
            self.kernel.assign([place], [terms[at] if self.is_single else self.as_stored(terms[at])])

    def publish(self, places: dict[int, str]) -> None:
        for at, place in places.items():
            if self.is_single:
                self.kernel.known[at] = (place, ATOM)
            else:
                self.kernel.know_stored(at, place)
