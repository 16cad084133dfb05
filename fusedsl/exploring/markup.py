"""The HTML that a plan, a table of schedules and the panel share. Every argument is text, never markup."""

from __future__ import annotations

import base64
import re
from collections.abc import Collection, Iterable, Sequence
from html import escape
from typing import Literal

from fusedsl.backends.interface import Kernel
from fusedsl.exploring.extra import optional

_LONG_CELL = 40  # characters; a narrow window scrolls before it squeezes such a column
MAX_LINES = 400  # of a listing: the HTML is saved with the notebook
GREY = "#8888"
_BAR_WIDTH = 160

# Greys are translucent, and each hue is mixed with the page's text colour, so any theme will do.
_HUES = {
    ".k,.kn,.kc,.ow": "#a550e6",
    ".kt,.nb,.nf": "#2f81f7",
    ".m,.mi,.mf,.mh": "#d9730d",
    ".s,.s1,.s2,.sd": "#1f9d55",
    ".c,.c1,.cm": "#808890",
}
_RULES = {
    "": "font:13px/1.45 system-ui,sans-serif;max-width:980px;text-align:left;width:100%;contain:inline-size",
    "p": "margin:4px 0",
    ".quiet": "opacity:.75",
    ".scroll": "overflow-x:auto;margin:8px 0",
    # A notebook that is not trusted loses these rules and all inline SVG, and shows the image.
    ".still": "display:none",
    ".live": "display:block!important",
    ".card": "border-left:3px solid;padding:1px 0 1px 10px;margin:10px 0",
    "summary": "cursor:pointer;display:list-item",
    "pre": "font:12px/1.4 ui-monospace,Menlo,Consolas,monospace;margin:4px 0;"
    "padding:8px;border-radius:6px;background:#8882;color:inherit;word-break:normal",
    "table": "border-collapse:collapse;margin:6px 0;font-size:13px;color:inherit;table-layout:auto",
    "table tbody tr,table tbody tr:nth-child(n)": "background:none",
    # Long selectors, to outweigh Jupyter's own rules for tables.
    ".scroll table tr th,.scroll table tr td": "text-align:left;vertical-align:top;padding:3px 6px;"
    "border-bottom:1px solid #8884;max-width:none;word-break:normal;overflow-wrap:normal",
    ".scroll table tr .words": "min-width:16em",
    ".scroll table tr .number": "text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums",
    **{kinds: f"color:{hue};color:color-mix(in srgb,{hue} 75%,currentColor)" for kinds, hue in _HUES.items()},
}
# A sanitiser keeps an element's own style, so what it cannot do without is written there.
_BAR_STYLE = "display:inline-block;height:9px;border-radius:2px;padding-left:2px"
_CODE_STYLE = "max-height:420px;overflow:auto;white-space:pre"
_STYLE = "".join(
    ",".join(f"div.fusedsl {each}" for each in selectors.split(",")) + f"{{{rule}}}"
    for selectors, rule in _RULES.items()
)


class Html(str):
    """Text that a notebook shows as a page."""

    def _repr_html_(self) -> str:
        return str(self)


def as_text(text: object) -> str:
    """Safe between tags and inside quotes. XML has no way to write most control characters."""
    return escape(re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text)))


def page(parts: Iterable[str]) -> Html:
    # MathJax would read the text between two dollar signs as a formula.
    body = "\n".join(parts)
    return Html(f'<div class="fusedsl tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>\n{body}</div>')


def paragraph(text: str, *, lead: str = "", quiet: bool = False) -> str:
    opening = '<p class="quiet">' if quiet else "<p>"
    return opening + f"<b>{as_text(lead)}</b> " * bool(lead) + f"{as_text(text)}</p>"


def bar(share: float, fill: str, words: str) -> str:
    look = f"width:{_BAR_WIDTH * share:.0f}px;margin-right:{_BAR_WIDTH * (1 - share) + 8:.0f}px"
    return f'<div><span style="{_BAR_STYLE};{look};background:{fill}"></span>{as_text(words)}</div>'


def code(text: str) -> str:
    """Lines to copy, which wrap at their spaces."""
    return f'<pre style="white-space:pre-wrap">{as_text(text)}</pre>'


def picture(inline: str, standalone: str, description: str) -> str:
    """Two forms of one SVG: the first takes the page's colours, and the second survives a sanitiser."""
    data = base64.b64encode(standalone.encode()).decode()
    return (
        f'<img class="still" alt="{as_text(description)}" src="data:image/svg+xml;base64,{data}">'
        f'<div class="live scroll" hidden style="display:none">{inline}</div>'
    )


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()) -> str:
    """The columns whose heads are among `numbers` are set to the right."""
    rows = list(rows)
    longest = (max((len(str(cells[at])) for cells in rows), default=0) for at in range(len(heads)))
    looks = [
        ' class="number"' if head in numbers else ' class="words"' * (length > _LONG_CELL)
        for head, length in zip(heads, longest, strict=True)
    ]

    def row(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(looks, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{look}>{as_text(cell)}</{tag}>" for look, cell in pairs) + "</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="scroll"><table><thead>{row("th", heads)}</thead><tbody>{body}</tbody></table></div>'


def listing(
    kernel: Kernel, device: str, part: Literal["source", "assembly"], *, unfolded: bool = False
) -> str:
    name, lexer = {
        ("source", True): ("LLVM IR", "llvm"),
        ("source", False): ("numba.cuda source", "python"),
        ("assembly", True): ("assembly", "gas"),
        ("assembly", False): ("PTX", "ptx"),
    }[part, device == "cpu"]
    lines = (kernel.source if part == "source" else kernel.assembly()).splitlines()
    shown = f"the first {MAX_LINES} of " * (len(lines) > MAX_LINES)
    text = _highlighted("\n".join(lines[:MAX_LINES]), lexer)
    return (
        f"<details{' open' * unfolded}><summary>{as_text(kernel.name)}: {name}, {shown}{len(lines)} lines"
        f"</summary><pre style='{_CODE_STYLE}'>{text}</pre></details>"
    )


def _highlighted(source: str, lexer: str) -> str:
    if (lexers := optional("pygments.lexers")) is None:
        return as_text(source)
    # Pygments' own formatter wraps every token, coloured or not, which makes a page several times larger.
    short_names = optional("pygments.token").STANDARD_TYPES
    coloured = {kind.removeprefix(".") for kinds in _HUES for kind in kinds.split(",")}
    return "".join(
        f'<span class="{kind}">{as_text(text)}</span>' if kind in coloured else as_text(text)
        for token, text in lexers.get_lexer_by_name(lexer).get_tokens(source)
        for kind in [short_names.get(token)]
    )
