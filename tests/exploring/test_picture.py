import gc
import itertools
import re
import sys
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest

import fusedsl
from fusedsl import fuse
from fusedsl.exploring.boxes import flows_of
from fusedsl.exploring.costs import least_traffic

SVG = "{http://www.w3.org/2000/svg}"


def on_gpu(*shape, dtype="float16"):
    return fusedsl.spec(shape, dtype, device="cuda")


def dense(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return np.tanh(centred @ w)


def chain(x, y):
    for _ in range(25):
        x = np.tanh(x * y + 1) - x
        x = np.tanh(x * y + 1) - x
    return x


def overwrite(x, y):
    x[1:] = x[:-1] + y[1:]
    return x[::2], y.copy()


def branching(x, y):
    return np.unique(x) if x.sum() > 0 else y


def many_arrays(x, y):
    return [np.sort(x * k) + y for k in range(25)]


def texts(plan):
    return [text.text for text in ElementTree.fromstring(plan.to_svg()).iter(f"{SVG}text")]


def test_edges_follow_the_users_ops():
    flows = flows_of(fuse(dense).plan(on_gpu(8, 16), on_gpu(16, 4)).segments)
    edges = [{(a.title, box.title) for box in flow.boxes for a in box.operands} for flow in flows]
    assert edges[0] == {("x", "mean"), ("x", "subtract"), ("mean", "subtract"), ("subtract", "centred")}
    assert edges[1] == {("centred from #0", "matmul"), ("w", "matmul"), ("matmul", "t2")}
    assert edges[2] == {("t2 from #1", "tanh"), ("tanh", "result")}


def test_the_picture_has_types_reasons_and_lines():
    shown = texts(fuse(dense).plan(on_gpu(8, 16), on_gpu(16, 4)))
    assert {"f16[8,16]", "f16[8,1]", "f16[8,4]", "#1 fallback", "return np.tanh(centred @ w)"} <= set(shown)
    assert any(text.startswith("Why: matmul") for text in shown)
    assert f"test_picture.py:{dense.__code__.co_firstlineno + 2}" in shown


@pytest.mark.parametrize("function", [dense, chain, overwrite, branching, many_arrays, lambda x, y: x])
def test_boxes_never_overlap_or_leave_the_picture(function):
    plan = fuse(function).plan(np.ones((8, 8)), np.ones((8, 8)))
    root = ElementTree.fromstring(plan.to_svg())
    rectangles = root.findall(f"{SVG}g/{SVG}rect")
    boxes = [[float(each.get(name)) for name in ("x", "y", "width", "height")] for each in rectangles]
    assert all(x >= 0 and x + width <= float(root.get("width")) for x, _, width, _ in boxes)
    for (x, y, width, height), (u, v, across, down) in itertools.combinations(boxes, 2):
        assert x + width <= u or u + across <= x or y + height <= v or v + down <= y


def test_two_hundred_ops_fit_on_a_screen():
    plan = fuse(chain).plan(on_gpu(8, 8), on_gpu(8))
    assert float(ElementTree.fromstring(plan.to_svg()).get("height")) < 900
    assert "ops 175 to 199" in texts(plan)


def test_independent_ops_do_not_make_it_wide():
    plan = fuse(lambda xs: [x * x + x for x in xs]).plan([on_gpu(8, 8) for _ in range(30)])
    assert float(ElementTree.fromstring(plan.to_svg()).get("width")) < 1200


def test_bytes_against_numpy():
    x, y = (on_gpu(1024, 256, dtype="float32") for _ in range(2))
    page = fuse(lambda x, y: x * y + x).plan(x, y)._repr_html_()
    assert "3 MiB fused" in page and "6 MiB in unfused NumPy" in page


def test_a_stencil_reads_its_array_once():
    (segment,) = fuse(lambda x: x[2:] + x[1:-1] + x[:-2]).plan(np.ones(1002)).segments
    assert least_traffic(segment._scheduled.nest) == 8 * (1002 + 1000)


def test_source_is_highlighted_and_assembly_comes_on_request():
    plan = fuse(lambda x: x + 1).plan(np.ones(64))
    assert '<span class="k">define</span>' in plan._repr_html_()
    assert ": assembly" not in plan._repr_html_() and ": assembly" in plan.to_html(assembly=True)


@pytest.mark.parametrize("has_extra", [True, False])
def test_the_users_text_stays_text(has_extra, monkeypatch, tmp_path):
    if not has_extra:
        for module in ("fast_sugiyama", "pygments.lexers"):
            monkeypatch.setitem(sys.modules, module, None)
    path, names = tmp_path / "<marquee>&.py", {"np": np}
    path.write_text("def f(x):\n    return np.sort(x['<marquee>'] + 1)  # <marquee>\x01\n")
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["f"].__name__ = '"><marquee>'
    plan = fuse(names["f"]).plan({"<marquee>": np.ones(8)})
    page = plan._repr_html_()
    assert "<marquee" not in page and "&lt;marquee&gt;&amp;.py" in page
    assert ("<svg" in page, "<table" in page) == (has_extra, not has_extra)
    if has_extra:
        assert "<marquee>&.py:2" in texts(plan)
    else:
        assert not re.search('<span class="k', page)
        with pytest.raises(ImportError, match="notebook"):
            plan.to_svg()


def test_a_plan_keeps_no_argument_alive():
    x = np.ones((8, 8))
    alive, plan = weakref.ref(x), fuse(dense).plan(x, x)
    del x
    gc.collect()
    assert alive() is None and "f64[8,8]" in texts(plan)
