"""Draws programs that are mostly Python: objects, aliases, closures, handlers, generators and loops.

All their numbers are small whole ones, so that results must be equal to the last bit.
"""

import random
import re
import textwrap

WORLD = """
import collections, contextlib, dataclasses, functools, math
import numpy as np

class Refused(Exception): pass
Pair = collections.namedtuple("Pair", "array number")

@dataclasses.dataclass
class Box:
    w: np.ndarray
    k: float = 2
    rate = 3
    def __post_init__(self): self.v, self.m = np.ones(2), np.eye(4)
    @property
    def twice(self): return self.k * 2 % 7
    @twice.setter
    def twice(self, value): self.k = value % 5
    def apply(self, a): return (a + self.w * type(self).rate) % 11
    def __add__(self, other): return Box(self.w + other, self.k)
    def __call__(self, a):
        self.k = (self.k + 1) % 5
        return a + self.k

class Settings:
    def __getattr__(self, name):
        if name.startswith("_"): raise AttributeError(name)
        return TABLE.get(name, 1)

def counter():
    count = 0
    def tick():
        nonlocal count
        count = (count + 1) % 4
        return count
    return tick

def steps(a, count):
    for at in range(count):
        yield (a + at) % 11

@contextlib.contextmanager
def noted():
    LOG.append("in")
    try: yield len(LOG) % 3
    finally: LOG.append("out")

def bump(amount=1):
    global G
    G = (G + amount) % 6
    return G

untraced = functools.lru_cache(0)(lambda a: (a * 3) % 7)
halves = functools.lru_cache(0)(lambda a: (a // 2, a))

def scaled(a, by=2, *, plus=0): return (a * by + plus) % 11

G, GA, LOG, TABLE, SETTINGS, TICK = 2, np.arange(4.0), [], {"p": 1, "q": 2}, Settings(), counter()
SHARED, RNG, QUEUE = Box(np.ones(4)), np.random.default_rng(0), collections.deque(maxlen=2)
FEED = (at % 5 for at in range(10**6))
x, y, n, box, items = np.arange(4.0), np.ones(4), 2, Box(np.arange(4.0)[::-1].copy()), [1, 2, 3]
twin, grid = items, np.arange(160.0).reshape(40, 4) % 7
"""
PARAMETERS = "x, y, n, box, items, twin, grid"

# In a form, A is an array of four, N a number, I a whole number, C a condition, and S a block.
FORMS = {
    "A": """
        x ; y ; a ; a ; b ; b ; GA
        box.w ; SHARED.w ; grid[I] ; (A + A) % 11 ; (A * N) % 11 ; (A - N) ; A[::-1]
        box.apply(A) ; box(A) ; (box + A).w ; Box(A, N).apply(A) ; scaled(A) ; scaled(A, N, plus=N) ; A.copy()
        np.where(A > N, A, N) ; np.roll(A, I) ; np.full(4, 1.0 * N) ; RNG.integers(0, 5, 4) * 1.0 ; np.sort(A)
        sum(steps(A, 3)) % 11 ; Pair(A, N).array ; (lambda v: v + k)(A) ; functools.partial(scaled, A)(N)
        [A, A][I % 2] ; {"u": A, "v": A}["uv"[I % 2]] ; (A if C else A) ; np.array([N, N, 1, 2.0])
        TABLE.get("w", x) ; next(iter(steps(A, 2))) ; np.maximum.accumulate(A) ; np.unique(A).sum() % 11 + A
    """,
    "N": """
        I ; I ; m ; box.k ; box.twice
        SHARED.k ; float(A[1]) ; A.sum() % 11 ; A.max() ; (N + N) % 11 ; abs(N - 2)
        min(N, N) ; max([N, N]) ; math.floor(N / 2) ; 0.0 ; 4.0 ; sorted([N, N, 1])[1] ; grid[I, 2] ; (N or 3)
    """,
    "I": """
        n ; k ; G ; 1 ; 3 ; 0
        Box.rate ; type(box).rate ; TABLE["p"] ; SETTINGS.q ; SETTINGS.other ; len(items) % 5
        items[0] ; twin[-1] ; TICK() ; bump() ; next(FEED) ; (I + I) % 5 ; int(N) % 5 ; len(x) ; len(LOG) % 4
        sum(TABLE[key] for key in "pq") % 5 ; getattr(box, "extra", 2)
        len(f"{k}{m:.1f}") % 5 ; sum(items) % 5
    """,
    "C": """
        N > 2 ; I == 1 ; A.sum() > 14 ; (A > 5).any() ; items is twin ; x is y ; box is SHARED ; "r" in TABLE
        not LOG ; I in items ; C and C ; C or C ; isinstance(m, float) ; hasattr(box, "extra") ; a is x
    """,
    "S": """
        a = A ; a = A ; b = A ; m = N ; k = I ; a, b = b, a ; a += N ; x %= 7 ; y[I % 4] = N ; b[:2] = A[2:]
        grid[I] = A ; GA[:] = A ; box.w = A ; box.w += 1
        box.k = N ; box.twice = I ; SHARED.w = A ; Box.rate = I
        box.extra = I ; G = I ; TABLE["p"] = I ; TABLE["r"] = N ; TABLE["w"] = A ; TABLE.pop("r", None)
        items.append(I) ; items[0] = I ; twin[-1] = I ; items.reverse() ; LOG.append(A) ; LOG.append((N, k))
        LOG.append({"a": A}) ; QUEUE.append(A) ; print(N, A)
        RNG.shuffle(a) ; own.append(A) ; LOG.append(own)
        a = own[-1] ; m = 6 // (I - 1) % 5
        a = A[np.array([0, 1, 2, I + 1])] ; k = items[I] ; np.add(A, 1, out=b)
    """,
}
# Seeds from this one on draw library calls, selections and untraced code too. V is an array of any length,
# and M a square matrix. Lower seeds keep their programs, some of which once failed.
FIRST_WIDE_SEED = 100_000
WIDE_FORMS = {
    "A": """
        (M @ A) % 11 ; M[I % 4] ; M.sum(0) % 11 ; np.cumsum(A) % 11 ; np.resize(V, 4) ; halves(A)[I % 2]
        np.bincount(V.astype(int) % 4, minlength=4) * 1.0 ; untraced(A) ; A[np.argsort(A, kind="stable")]
        sum(QUEUE, A) % 11 ; next(iter(QUEUE), x) ; sum((each * box(A) for each in QUEUE), y) % 11
    """,
    "V": """
        v ; v ; box.v ; A[A > N] ; A[A > N] ; a[a > b] ; a[a > b] * 2 ; (V + 1) % 11 ; V[::-1] ; V[1:] ; V[:I]
        np.flatnonzero(A > N) * 1.0 ; np.unique(V) ; np.concatenate([V, A])[:9] ; M[A > N].sum(1) % 11
        v[v > N] ; M[A > N][:, I % 4] ; np.sort(V) ; np.append(V, N)[-5:] ; np.repeat(A, I % 3)
    """,
    "M": """
        box.m ; box.m ; np.eye(4) ; grid[:4] ; grid[k : k + 4] ; M.T ; (M @ M) % 5 ; np.outer(A, A) % 5
        np.rint(np.linalg.inv(np.eye(4) + np.diag(A[1:] % 2, 1))) % 5 ; np.linalg.inv(np.diag(A % 2))
        np.stack([A, A, A, A]) ; np.sort(M, 0) ; (M + A) % 5
    """,
    "N": "V.sum() % 11 ; np.trace(M) % 11 ; (A @ A) % 11 ; np.sum(QUEUE) % 11",
    "I": "len(V) % 5",
    "S": """
        v = V ; v = V ; v += 1 ; box.v = V ; box.v, TABLE["v"] = V, V ; LOG.append(V) ; own.append(A[::-1])
        box.m = M ; box.m = M ; box.m[I % 4] = A ; a[A > N] = N ; b[a > 2] += a[a > 2] ; a, b = halves(A)
        box.m = (M @ box.m) % 5 ; a = (M @ A) % 11 ; box.v = box.v[box.v > N] ; box.v = np.append(box.v, A)
        QUEUE.extend([A, A]) ; own += [untraced(each) for each in QUEUE]
    """,
}
BLOCKS = [
    "if C:\n>S",
    "if C:\n>S\nelse:\n>S",
    "if C:\n    raise Refused(N)",
    "if C:\n    return A, N",
    "try:\n>S\nexcept (IndexError, ZeroDivisionError, np.linalg.LinAlgError, Refused):\n>S",
    "try:\n>S\nfinally:\n    LOG.append(k)",
    "with noted() as k:\n>S",
    "for k in range(3):\n>S",
    "for k in range(I):\n>S",
    "for i in range(n * 4 + 26):\n    grid[i % 40] = (grid[i % 40 - 1] + a) % 7\n>S",
    "for i in range(35):\n    k = i % 5\n>S\n    if C:\n        break",
    "for i, row in enumerate(grid):\n    a = (a + row * i) % 11\n    if C:\n        continue\n>S",
    "for b in steps(A, 2):\n>S",
    "for name, value in list(TABLE.items())[:2]:\n    m = (m + value) % 11\n>S",
    "turns = 0\nwhile (turns := turns + 1) < 6 and C:\n>S\nturns = 6",  # or one inside another never ends
    "def inner(v, by=I):\n    nonlocal k\n    k = (k + by) % 5\n    return v + k\na = inner(A)",
    "own = [A for _ in range(I + 1)]",
    "match [I, N]:\n    case [1, _]:\n        a = A\n    case [k, float()]:\n        b = A",
]
CHANGES = """
    pass ; pass ; pass ; n = (n + 1) % 5
    G = (G + 2) % 6 ; x = (x + 3) % 7 ; y = x ; y = x[::-1] ; y = np.ones(4)
    GA = GA * 0 + 2 ; GA[1] = 5 ; box.k = 1.0 ; box = SHARED ; Box.rate = 4 ; box.extra = 0 ; box.w = x
    TABLE["p"] = 4 ; TABLE["q"] = 0 ; TABLE["r"] = 1 ; twin = list(items) ; twin = items ; items[0] = 4
    items.append(2) ; LOG.clear() ; scaled.__defaults__ = (3,)
    x = grid[3] ; grid[:] = grid[::-1] ; SHARED.k = 0
"""
CALLS = 7


def _choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" ; ")]


class _Drawing(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._wide = WIDE_FORMS if seed >= FIRST_WIDE_SEED else {}

    def forms(self, kind):
        return _choices(FORMS.get(kind, "")) + _choices(self._wide.get(kind, ""))


def _expanded(form, rng, depth):
    def hole(match):
        forms = rng.forms(match[0])
        return _expanded(
            rng.choice(forms if depth > 0 else [f for f in forms if not _HOLE.search(f)] or ["n > 2"]),
            rng,
            depth - 1,
        )

    return _HOLE.sub(lambda match: f"({hole(match)})", form)


_HOLE = re.compile(r"\b[AVMNIC]\b")


def _block(rng, depth, most):
    lines = []
    for _ in range(rng.randint(1, most)):
        is_compound = depth > 0 and rng.random() < 0.4
        form = _expanded(rng.choice(BLOCKS if is_compound else rng.forms("S")), rng, rng.randint(0, 2))
        lines.append(
            re.sub(r"^>S$", lambda _: textwrap.indent(_block(rng, depth - 1, 2), "    "), form, flags=re.M)
        )
    return "\n".join(lines)


def program(seed):
    """The source of a function `f`, and a statement to run before each of its calls."""
    rng = _Drawing(seed)
    statements, results = _block(rng, 2, 5), _expanded("a, b, m, k, v, A, N", rng, 1)
    body = f"global G\na, b, m, k, v, own = x + 1, y, 1.0, n, x[1:], [x]\n{statements}\nreturn {results}"
    return f"def f({PARAMETERS}):\n{textwrap.indent(body, '    ')}\n", rng.choices(_choices(CHANGES), k=CALLS)
