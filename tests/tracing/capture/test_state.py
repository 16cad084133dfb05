"""Stores, branches, draws and calls of compiled code are replayed: each once, in order, with no body."""

import collections
import contextlib
import datetime
import decimal
import enum
import heapq
import itertools
import random
import sys
import traceback
import types
import warnings

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import scipy.stats
from support.compare import assert_same, check, fetched, normal, placed
from support.marks import heavy_on_cuda

import fusedsl
from fusedsl import fuse
from fusedsl.driver import pipeline
from fusedsl.support.trees import leaves_of

X = normal(6, dtype=float)
STEPS = 0


class Model:
    rate = 2.0

    def __init__(self, device="cpu"):
        self.state, self.time, self.log = placed(X, device), 0.0, []

    def step(self):
        global STEPS
        self.state = self.state * type(self).rate + self.time
        self.time += 0.5
        self.log.append(self.state.max())
        STEPS += 1


@heavy_on_cuda
def test_stores_are_replayed_and_a_clock_becomes_a_parameter(device, monkeypatch):
    ours, theirs, step, before = Model(device), Model(), fuse(Model.step), STEPS
    for turn in range(8):
        monkeypatch.setattr(Model, "rate", 2.0 if turn < 5 else 0.5)
        step(ours), theirs.step()
        assert_same(fetched(vars(ours)), vars(theirs), on_host=device == "cpu")
    assert before + 16 == STEPS and step.cache_info().traces == 3
    plan = step.plan(ours)
    assert plan.reruns_body is None and not plan.fallbacks and len(ours.log) == 8 and ours.time == 4


def test_a_new_branch_is_traced_once_and_repeats_no_effect(capsys):
    def f(x, rng, log):
        log.append("in")
        x += rng.random(6)
        print(f"{x.sum():.3f}")
        return x * 2 if x[0] > 0 else x - 1

    def history(function):
        rng, log = np.random.default_rng(0), []
        results = [function(X * 0 + start, rng, log) for start in (5, -5, 5, -5, 5)]
        return results, log, capsys.readouterr().out, rng.random()

    assert_same(history(fused := fuse(f)), history(f))
    assert fused.cache_info().traces == 2
    assert [branch.taken for branch in fused.plan(X * 0 - 5, np.random.default_rng(0), []).branches] == [
        False
    ]
    assert not capsys.readouterr().out


def test_two_names_for_one_object_may_part_between_calls():
    def f(a, b, rng):
        a.append(rng.random())
        return len(b) if rng.random() < 0.5 else b[-1]

    def history(function):
        rng, one, other = np.random.default_rng(1), [0], [1]
        return [function(one, one if turn % 3 else other, rng) for turn in range(12)], one, other

    assert history(fuse(f)) == history(f)


def test_effects_before_an_error_stand_and_those_after_it_do_not():
    def f(total, at, box):
        total += 1
        box.seen = total[0] * 1
        np.add.at(total, at, 1)
        box.seen = None

    fused = fuse(f)
    for at in ([0, 1], [0, 9], [1, 1], [9, 0]):
        outcomes = []
        for function in (fused, f):
            total, box = np.zeros(3), types.SimpleNamespace()
            with contextlib.suppress(IndexError):
                function(total, np.array(at), box)
            outcomes.append((total, box.seen))
        assert_same(*outcomes)


@heavy_on_cuda
def test_a_handler_catches_what_data_decides(device):
    @fuse
    def f(x, at, n):
        try:
            return x[at] * (1 / n)
        except (IndexError, ZeroDivisionError) as error:
            return x * (type(error) is IndexError)

    for at, n in ([0, 1], 2), ([0, 9], 2), ([1, 2], 0), ([3, 3], 4):
        check(f, X, np.array(at), n, device=device, again=False)


class Mode(enum.IntEnum):
    DOUBLE = 2


class Anything:
    def __getattr__(self, name):
        return len(name)


def labelled(x, n):
    with contextlib.suppress(AttributeError):
        (y := x + n).name = "shifted"
    return y, hasattr(y, "name")


def shuffled(x, n):
    np.random.default_rng(n).shuffle(x)


def frozen(x, n):
    y = x * n
    y.setflags(write=False)
    x.flat[::2] = y.flat[n]
    return y.flags.writeable, x.flags.c_contiguous, x[::2].flags["C_CONTIGUOUS"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * datetime.timedelta(hours=n).total_seconds(),
        lambda x, n: x * float(decimal.Decimal(n) / 4),
        lambda x, n: x * Anything().abc * Mode(2) + n,
        lambda x, n: {n: x.shape},
        lambda x, n: sorted([x + n, x], key=lambda a: a.sum())[0],
        labelled,
        shuffled,
        frozen,
    ],
)
@heavy_on_cuda
def test_ordinary_python(function, device):
    fused = fuse(function)
    for n in (1, 2, 3):
        check(fused, X, n, device=device, again=False)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.add(x.astype("f4"), 3.0, casting="equiv"), TypeError),
        (lambda x: np.reshape(x, (True, -1)), TypeError),
        (lambda x: np.array(x, copy="yes"), ValueError),
        (lambda x: np.add.at(x + 1, np.arange(3), x[None, :3]), ValueError),
        (lambda x: (x + 1).flat.__setitem__(1, [1, 2]), ValueError),
        (lambda x: [np.linalg.inv(x.reshape(2, 3)[:, :2] * 0), x][1], np.linalg.LinAlgError),
    ],
)
def test_what_numpy_refuses_is_refused(function, error):
    for each in (function, fuse(function)):
        with pytest.raises(error):
            each(X)


@pytest.mark.parametrize(
    ("function", "kernels"), [(scipy.optimize.rosen, 1), (scipy.special.softmax, 1), (scipy.stats.zscore, 5)]
)
def test_python_in_other_packages_is_traced(function, kernels):
    plan = check(function, X)
    assert 1 <= len(plan.kernels) <= kernels and plan.reruns_body is None and not plan.unsupported_ops()


def test_warnings_and_tracebacks_name_the_users_line_in_a_replay_too():
    @fuse
    def f(x, text):
        warnings.warn("here", stacklevel=1)
        warnings.warn("there", stacklevel=2)
        return x * decimal.Decimal(text).adjusted()

    first = f.__wrapped__.__code__.co_firstlineno
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            line = sys._getframe().f_lineno, f(X, "10")
        assert [(each.filename, each.lineno) for each in caught] == [
            (__file__, first + 2),
            (__file__, line[0]),
        ]
    with pytest.raises(decimal.InvalidOperation) as error, pytest.warns(UserWarning):
        f(X, "ten")
    assert (__file__, first + 4) in [each[:2] for each in traceback.extract_tb(error.tb)]


def test_a_debugger_sees_the_lines_of_a_first_call():
    def f(x):
        y = x + 1
        return y * 2

    lines = []

    def observe(frame, event, _):
        lines.extend([frame.f_lineno] * (event == "line"))
        return observe if frame.f_code.co_filename == __file__ else None

    before = sys.gettrace()
    sys.settrace(observe)
    try:
        fuse(f)(X)
    finally:
        sys.settrace(before)
    assert lines == [f.__code__.co_firstlineno + 1, f.__code__.co_firstlineno + 2]


def test_a_plan_advances_no_generator():
    rng, feed, items = np.random.default_rng(0), (n for n in range(3)), iter([1, 2])
    assert fuse(lambda x, rng, items: x + rng.random(6) + next(items)).plan(X, rng, items).complete
    assert not fuse(lambda x, feed: x + next(feed)).plan(X, feed).complete
    assert (rng.random(), next(feed), next(items)) == (np.random.default_rng(0).random(), 0, 1)


def test_a_plan_tells_of_numpys_draws_for_a_gpu():
    f, rng = fuse(lambda x, rng: x + rng.random(x.shape)), np.random.default_rng(0)
    assert "each call uploads them" in repr(f.plan(fusedsl.spec(8, float, "cuda"), rng))
    assert "upload" not in repr(f.plan(X, rng))


def test_a_function_that_keeps_missing_backs_off():
    f = fuse(lambda x, n: x * len([None] * n))
    for n in range(400):
        assert_same(f(X, n), X * n)
    assert f.cache_info().traces < 150 and "runs plain" in f.last_miss
    assert "keeps missing" in f.plan(X, 1).reruns_body


def test_unknown_bytecode_runs_plain_with_one_warning(monkeypatch):
    monkeypatch.setattr(pipeline, "IS_KNOWN_VERSION", False)
    monkeypatch.setattr(pipeline, "_warned_about", set())
    with pytest.warns(fusedsl.FusionWarning, match="bytecode") as caught:
        assert_same([fuse(np.exp)(X), fuse(np.sin)(X)], [np.exp(X), np.sin(X)], exact=True)
    assert len(caught) == 1


def test_options_are_checked_when_they_are_given():
    with pytest.raises(TypeError, match="True or False"):
        fuse(fastmath="False")
    for blocklist in ([np.exp], (name for name in ["exp"])):
        plan = fuse(blocklist=blocklist)(lambda x: np.exp(x) + 1).with_options().plan(X)
        assert [segment.ops for segment in plan.fallbacks] == [("exp",)]


def test_a_function_of_many_tiny_pieces_runs_plain_until_its_arrays_grow():
    def halving(x):
        for _ in range(4):
            x = x / 2 if x.nonzero() else x
            x = x + 1 if x.nonzero() else x
        return x

    f, small, large = fuse(halving), abs(X), np.ones(100_000)
    for _ in range(20):
        assert_same(f(small), halving(small))
    assert "runs plain" in f.last_miss and not f.plan(small).kernels and f.plan(large).kernels


def test_a_plan_leaves_files_classes_and_pythons_generators_alone(tmp_path):
    def f(x, draw, model, path):
        x = x + draw()
        type(model).rate += 1
        path.write_text("gone")
        return x

    (path := tmp_path / "kept").write_text("kept")
    rng = random.Random(0)
    assert not fuse(f).plan(X, rng.random, Model(), path).complete
    assert (path.read_text(), Model.rate, rng.random()) == ("kept", 2.0, random.Random(0).random())


def test_a_file_that_is_dropped_is_closed_at_once(tmp_path):
    @fuse
    def f(x, name):
        open(name, "w").write(str(x.max()))  # noqa: SIM115
        with open(name) as file:
            return file.read()

    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        assert [f(X + n, str(tmp_path / "peak")) for n in range(3)] == [str((X + n).max()) for n in range(3)]


class Base:
    def __sub__(self, other):
        return "own"

    def __rsub__(self, other):
        return "reflected"


class Derived(Base):
    pass


def through_a_view(x, table):
    view = types.MappingProxyType(table)
    table["a"] += 1
    return x * view["a"]


def growing(x, table):
    for key in table:
        table[key * 2] = 0


def in_a_handler(x, table):
    try:
        return table["missing"]
    except KeyError:
        return traceback.format_exc().splitlines()[-1]


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        growing,
        in_a_handler,
        lambda x, table: (Base() - Derived(), "*" * (x > 0).sum(), "%(a)s" % table),  # noqa: UP031
        lambda x, table: (repr(table), type(table | {}).__name__, table.keys().isdisjoint("z")),
    ],
)
def test_containers_and_operators_keep_pythons_rules(function):
    def history(each):
        table, outcomes = collections.OrderedDict(a=1, b=2), []
        for _ in range(3):
            try:
                outcomes.append(each(X, table))
            except RuntimeError:
                outcomes.append("changed in the loop")
        return outcomes, dict(table)

    assert_same(history(fuse(function)), history(function))


@pytest.mark.parametrize("rows", [3, 40, 100])
def test_numpy_sees_a_store_to_a_row_of_a_table(rows):
    def f(x, table):
        table[1][2] += 1
        table[2].append(table[2].pop() + 1)
        return x + np.array(table)[1:3].sum()

    fused, (ours, theirs) = fuse(f), ([[0.0] * 20 for _ in range(rows)] for _ in range(2))
    for _ in range(3):
        assert_same(fused(X, ours), f(X, theirs), exact=True)
    assert ours == theirs


def test_numpy_sees_a_write_to_an_array_among_the_rows_of_a_table():
    def f(table):
        table[1] += 1
        return np.array(table)

    fused, (ours, theirs) = fuse(f), ([[0.0] * 50, np.zeros(50)] for _ in range(2))
    for _ in range(3):
        assert_same(fused(ours), f(theirs), exact=True)


def test_an_operator_method_that_declines_runs_once():
    class Shy:
        asked = 0

        def __add__(self, other):
            self.asked += 1
            return NotImplemented

    def f(x, shy):
        with contextlib.suppress(TypeError):
            shy + datetime.timedelta(1)
        return x * shy.asked

    fused, shy = fuse(f), Shy()
    for count in (1, 2, 3):
        assert_same(fused(X, shy), X * count, exact=True)


def test_sum_is_pythons_own():
    def f(x, tenth):
        return x * sum([tenth] * 10), sum([1e100, 1, tenth, -1e100, x]), sum([(tenth,), (2,)], ()), sum([])

    fused = fuse(f)
    for tenth in (0.1, 0.7, 1):
        assert_same(fused(X, tenth), f(X, tenth), exact=True)
    with pytest.raises(TypeError, match="can't sum strings"):
        fuse(lambda x: sum(["a", "b"], ""))(X)


@pytest.mark.parametrize(
    "make", [reversed, lambda xs: itertools.product(xs, repeat=2), lambda xs: itertools.permutations(xs, 2)]
)
def test_an_iterator_that_is_returned_half_used_is_the_real_one(make):
    def f(x):
        items = make([x + 1, x * 2, x - 3])
        return next(items), items

    fused = fuse(f)
    for _ in range(3):
        (first, ours), (expected, theirs) = fused(X), f(X)
        assert type(ours) is type(theirs)
        assert_same((first, list(ours)), (expected, list(theirs)), exact=True)
    assert fused.cache_info().traces == 1


def test_an_array_lacks_the_attributes_of_its_class():
    names = ("__call__", "__name__", "__dict__", "mro", "__len__", "shape", "__class__", "__doc__")
    check(lambda x: [hasattr(each, name) for each in (x, x.sum()) for name in names], X, again=False)


def test_to_set_the_shape_of_a_new_array_cuts_nothing(device):
    def f(x):
        y = same = x[:, None] + x[:3]
        y.shape = -1
        y[1] = 0
        try:
            (x[:, None] + x[:2]).T.shape = -1
        except AttributeError:
            return same * 2

    assert not check(f, X, device=device, exact=True).reruns_body


def test_a_function_whose_traces_cannot_be_kept_soon_runs_plain():
    def quicksort(a):
        if len(a) < 2:
            return a
        return np.concatenate([quicksort(a[a < a[0]]), a[a == a[0]], quicksort(a[a > a[0]])])

    fused, values = fuse(quicksort), normal(150)
    for _ in range(8):
        assert_same(fused(values), np.sort(values), exact=True)
    assert fused.cache_info().traces == 3 and "runs plain" in fused.last_miss


def test_an_op_whose_result_is_a_view_of_its_own_work_counts_as_work():
    def gates(state, gate):
        for axis in range(state.ndim):
            state = np.tensordot(state, gate, (axis, 0)).T
        return state

    f, state, gate = fuse(gates), normal(*[2] * 14, dtype=float), np.eye(2)
    for _ in range(20):
        assert_same(f(state, gate), gates(state, gate))
    assert f.plan(state, gate).kernels


@pytest.mark.parametrize("used", [0, 1, 2, 4])
@pytest.mark.parametrize("kind", [itertools.cycle, itertools.pairwise])
def test_a_half_used_iterator_that_keeps_its_items_goes_on_with_real_arrays(kind, used):
    def start(x, state):
        state.items = kind([x + 1, x * 2, -x])
        return [next(state.items, None) for _ in range(used)]

    f = fuse(start)
    for x in (X, X + 1, X + 2):
        ours, numpys = types.SimpleNamespace(), types.SimpleNamespace()
        assert_same(f(x, ours), start(x, numpys))
        assert type(ours.items) is kind
        got, wanted = (list(itertools.islice(each.items, 7)) for each in (ours, numpys))
        assert {type(leaf) for leaf in leaves_of(got)} <= {np.ndarray}
        assert_same(got, wanted)
    assert f.cache_info().traces == 1


def test_a_small_function_runs_plain_once_its_replays_have_lost_enough():
    def bump(x, at):
        x[at] += 1
        return np.sort(x)[at]

    f, ours, numpys = fuse(bump), X.ravel().copy(), X.ravel().copy()
    for call in range(1000):
        assert f(ours, call % 3) == bump(numpys, call % 3)
        assert call > 100 or "runs plain" not in f.last_miss
    assert "runs plain" in f.last_miss and "too few elements" in f.plan(ours, 0).segments[0].reason


def test_a_method_that_runs_plain_on_a_small_object_is_replayed_on_a_large_one():
    def halving(state):
        for _ in range(4):
            state.x = state.x / 2 if state.x.nonzero() else state.x
            state.x = state.x + 1 if state.x.nonzero() else state.x

    f, small, large = fuse(halving), *(types.SimpleNamespace(x=np.ones(n)) for n in (4, 100_000))
    for _ in range(20):
        f(small)
    assert "runs plain" in f.last_miss and not f.plan(small).kernels and f.plan(large).kernels
    calls = sum(f.cache_info()[:2])
    f(large), f(small)
    assert sum(f.cache_info()[:2]) == calls + 1 and (large.x == 1.9375).all()


EVALUATIONS, LATEST = [], None


def note_evaluation(t):
    global LATEST
    LATEST = t
    EVALUATIONS.append(t)


def test_a_plan_leaves_the_globals_of_a_callback_alone():
    def integrand(t):
        note_evaluation(t)
        return t

    plan = fuse(lambda x: x * scipy.integrate.quad(integrand, 0, 1)[0]).plan(X)
    assert plan.complete and plan.kernels and not EVALUATIONS and LATEST is None


def test_a_function_whose_state_grows_at_each_call_soon_runs_plain():
    def remember(state, row):
        state.rows = np.vstack([state.rows, row])
        return state.rows.mean(0)

    f, ours, numpys = fuse(remember), *(types.SimpleNamespace(rows=np.ones((3, 4))) for _ in range(2))
    for call in range(100):
        assert_same(f(ours, np.full(4, call / 2)), remember(numpys, np.full(4, call / 2)))
    assert f.cache_info().misses < 10 and "its shapes keep changing" in f.last_miss


def test_a_function_with_state_learns_each_shape_of_its_arguments():
    def accumulate(state, batch):
        state.total = state.total + np.tanh(batch).sum(0)

    f, state = fuse(accumulate), types.SimpleNamespace(total=np.zeros(4))
    for rows in [*range(20, 40)] * 2:
        f(state, np.zeros((rows, 4)))
    assert f.cache_info()[:3] == (20, 20, 1) and not state.total.any()


def test_many_small_reductions_with_breaks_stay_compiled():
    def halving(x):
        for _ in range(4):
            x = x / 2 if x.mean() > 0 else x
        return x

    f = fuse(halving)
    for _ in range(100):
        assert_same(f(abs(X)), halving(abs(X)))
    assert f.cache_info().hits == 99


def test_a_function_that_only_hands_out_many_views_soon_runs_plain():
    f, table = fuse(lambda table: [*table, table[0] + 1]), normal(30, 3)
    for _ in range(100):
        assert all(np.shares_memory(row, table) for row in f(table)[:-1])
    assert "runs plain" in f.last_miss


@pytest.mark.parametrize(
    "kind", [dict, collections.OrderedDict, lambda **kw: collections.defaultdict(int, kw)]
)
def test_a_loop_that_stores_to_the_dict_that_it_goes_through_is_one_kernel(kind):
    def decay(weights):
        for name, values in weights.items():
            weights[name] = values * 0.5 + len(weights)

    f, ours, numpys = fuse(decay), kind(a=X, b=X + 1, c=X + 2), kind(a=X, b=X + 1, c=X + 2)
    assert len(f.plan(ours).segments) == 1
    for _ in range(3):
        f(ours), decay(numpys)
        assert_same(dict(ours), dict(numpys))


def test_a_key_that_a_loop_adds_to_its_dict_is_noticed():
    def grow(weights):
        for name in weights:
            weights[name + "'"] = weights[name] * 2

    for _ in range(2):
        with pytest.raises(RuntimeError, match="changed size"):
            fuse(grow)(weights := {"a": X, "b": X})
        assert list(weights) == ["a", "b", "a'"]


def test_a_view_that_is_returned_follows_each_calls_layout():
    f = fuse(lambda x, at: (x[at:, ::-1].T, x.reshape(-1)[1::2]), strict=True)
    for x in [normal(4, 6), normal(5, 3), normal(8, 6)[::2], normal(4, 6).astype(">f4"), normal(4, 6)]:
        for at in (1, 2):
            got, wanted = f(x, at), f.__wrapped__(x, at)
            assert_same(got, wanted)
            assert got[0].strides == wanted[0].strides and np.shares_memory(got[0], x)


def renames(table):
    for name in table:
        table[name + "'"] = table.pop(name) * 2


def puts_back(table):
    for name, values in table.items():
        del table[name]
        table[name] = values * 2


def adds_after_the_last(table):
    for name in table:
        if name == "b":
            table["z"] = table["b"] * 2


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("change", [renames, puts_back, adds_after_the_last])
@pytest.mark.parametrize("names", ["ab", "abc"])
def test_keys_that_change_under_a_loop_act_as_in_python(names, change, kind, is_own):
    def body(table):
        change(table := kind(table) if is_own else table)
        return [(name, float(values.max())) for name, values in table.items()]

    def outcome(function):
        try:
            return function(kind((name, X) for name in names))
        except RuntimeError as error:
            return type(error)

    f = fuse(body)
    assert [outcome(f), outcome(f)] == [outcome(body)] * 2


def quarters(image):
    if len(image) == 2 or image.std() < 0.1:
        return 1
    half = len(image) // 2
    return sum(quarters(image[i : i + half, j : j + half]) for i in (0, half) for j in (0, half))


def many_searches(x):
    def search(depth):
        return len((x + depth).nonzero()[0]) + (search(depth - 1) if depth else 0)

    return search(100)


@pytest.mark.parametrize(("function", "why"), [(quarters, "128 breaks"), (many_searches, "too little work")])
def test_a_recursion_with_many_small_breaks_goes_on_plain(function, why):
    f, image = fuse(function), normal(128, 128) if function is quarters else X
    assert f(image) == function(image)
    (tree,) = f._driver.caches.trees.values()
    assert why in tree.effort.obstacle and tree.effort.breaks < 140


def test_a_sparse_selection_whose_length_is_needed_is_picked_first_from_the_second_call():
    def tail(x):
        high = x[x > 3]
        return np.log(high[high < 4]) ** 1.5

    f, x = fuse(tail), normal(1 << 18, dtype=float)
    assert "log" in f.plan(x).segments[0].ops
    for _ in range(4):
        np.testing.assert_allclose(f(x), tail(x), rtol=1e-14)
    assert f.plan(x).segments[0].ops == ("greater",) and f.cache_info().traces == 2


@pytest.mark.parametrize(
    "collect",
    [
        lambda x: [x * k for k in range(5)],
        lambda x: [[x * k + j for j in range(2)] for k in range(2)],
        lambda x: (x + 1, [x * 2, (x * 3, x)], {"a": x - 1, "b": x - 2}, [np.stack([x + k for k in (1, 2)])]),
    ],
)
def test_what_is_being_collected_when_tracing_ends_stays_whole(collect, monkeypatch):
    def body(x):
        print(end="")  # an effect, after which the body cannot start again
        return collect(x)

    for steps in range(5, 40, 2):
        monkeypatch.setattr("fusedsl.tracing.capture.gate.MAX_HOOKS", steps)
        assert_same(fuse(body)(X), body(X))


@pytest.mark.parametrize("small_calls", [1, 100])
@pytest.mark.parametrize("make", [np.ones, int])
def test_small_calls_do_not_make_later_large_ones_plain(make, small_calls):
    def waves(given):
        x = np.arange(given) * 0.5 if type(given) is int else given * 0.5
        return np.sin(x[x.nonzero()])

    f = fuse(waves)
    for _ in range(small_calls):
        f(make(4))
    assert ("runs plain" in f.last_miss) == (small_calls == 100)
    before, large = sum(f.cache_info()[:2]), make(50_000)
    for _ in range(100):
        np.testing.assert_allclose(f(large), waves(large), atol=1e-14)
    assert sum(f.cache_info()[:2]) == before + 100


def test_a_captured_variable_stays_one_when_tracing_ends_on_a_new_branch():
    def body(x):
        for at in range(200):  # a rolled loop, to which a replay hands a cell of its own
            k = at
        if x.sum() > 0:
            return x * k
        opened = open(__file__)  # noqa: SIM115  # which ends the trace
        opened.close()
        k = 7
        seen = [(lambda: k)()]
        for at in range(3):
            k += at
        seen.append(k)
        k = -1
        return seen, lambda: k

    f = fuse(body)
    f(abs(X)), f(abs(X))
    seen, latest = f(-abs(X))
    assert (seen, latest()) == ([7, 10], -1)


def test_selections_can_be_stored(device):
    def cull(state, log, limit):
        alive = state.age < limit
        state.age, state.speed = state.age[alive] + 1, state.speed[alive]
        log.append(state.speed[state.speed > 0] * 2)

    f, runs = fuse(cull), []
    for function, where in ((f, device), (cull, "cpu")):
        state, log = types.SimpleNamespace(age=placed(np.arange(6.0), where), speed=placed(X, where)), []
        with warnings.catch_warnings(action="ignore", category=fusedsl.FusionWarning):
            for _ in range(3):
                function(state, log, 5.0)
        runs.append(fetched((vars(state), log)))
    assert_same(*runs, on_host=device == "cpu")


def test_a_call_that_may_fail_can_follow_a_store_of_a_product():
    def update(state, *_):
        state.p = state.f @ state.p
        gain = np.linalg.inv(state.h @ state.h.T)
        state.p = np.eye(6) @ state.p
        return gain

    states = [types.SimpleNamespace(p=np.eye(6), f=np.eye(6) + 0.1, h=np.eye(3, 6)) for _ in range(2)]
    assert_same(fuse(update)(states[0], X, 0), update(states[1], X, 0))
    assert_same(*map(vars, states))


def averages(frames, x):
    frames.append(x * 2)
    return sum(frames) / len(frames), np.mean(frames, axis=0), np.stack(frames).max(0)


def grows_meanwhile(frames, x):
    for at, frame in enumerate(frames):
        if at == 1:
            frames.append(frame + x)


def prints_meanwhile(frames, x):
    for frame in frames:
        print(end="")
        x = x + frame
    return x


def hands_on_its_iterator(frames, x):
    frames.append(x + frames[0])
    return x + next(rest := iter(frames)), list(collections.deque(rest)), next(rest, None)


@pytest.mark.parametrize("body", [averages, grows_meanwhile, prints_meanwhile, hands_on_its_iterator])
def test_a_deque_of_arrays(body):
    f, runs = fuse(body), []
    for function in (f, body):
        frames, results = collections.deque([X, X * 3], maxlen=3), []
        for turn in range(6):
            try:
                results.append(function(frames, X + turn))
            except RuntimeError as error:
                results.append(str(error))
        runs.append((results, list(frames)))
    assert_same(*runs)


def test_what_is_made_of_a_full_deque_fuses():
    frames = collections.deque([X] * 3, maxlen=3)
    plan = fuse(lambda frames: (sum(frames) - np.mean(frames, axis=0)) * 2).plan(frames)
    assert len(plan.segments) == 1 and not plan.fallbacks


def test_a_stored_selection_can_go_to_an_op_that_may_fail():
    def body(state, x):
        state["kept"] = x[x > 0]
        return state["kept"].max()

    check(body, {}, X)


def counts_labels(state, x):
    labels = (x > 0) * 1
    state.counts[labels[0]] += 1
    state.pairs[labels[0], labels[1]] = len(state.pairs)
    state.seen.add(labels[2])
    state.seen.discard(labels[3] + 1)
    return dict(state.counts), dict(state.pairs), sorted(state.seen)


def scales_a_draw(state, x):
    noise = state.rng.normal(size=6)
    noise *= 0.1
    part = noise[2:]
    noise += x
    state.noise = noise
    return part * 2 if x.sum() > 0 else noise


def rearranges_lists(state, x):
    arrays = [x * 2, x * 3, x * 4]
    random.Random(1).shuffle(arrays)
    state.latest[:] = [x + 1, *state.latest[:1]]
    heapq.heappush(state.heap, (-len(state.heap), x * 5))
    return arrays, list(state.latest), list(state.heap)


def fills_a_window(state, x):
    state.frames.append(x * 2)
    return np.mean(state.frames, axis=0), np.vstack(state.frames)


@pytest.mark.parametrize("body", [counts_labels, scales_a_draw, fills_a_window, rearranges_lists])
def test_what_is_computed_on_a_device_meets_the_hosts_state(body, device):
    runs = []
    for function, where in ((fuse(body), device), (body, "cpu")):
        state = types.SimpleNamespace(counts=collections.Counter(), pairs={}, seen=set(), latest=[], heap=[])
        state.rng, state.frames = np.random.default_rng(0), collections.deque(maxlen=3)
        runs.append([fetched(function(state, placed(X + shift, where))) for shift in (9, 9, -9, 0, 9)])
    assert_same(*runs, on_host=device == "cpu")
