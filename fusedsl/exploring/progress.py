"""One progress bar for a whole search, which leaves nothing behind in a terminal or a saved notebook."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusedsl.exploring import markup
from fusedsl.exploring.extra import optional

Advance = Callable[[str], None]  # takes the name of the piece of work that starts now


@contextmanager
def progress(total: int) -> Iterator[Advance]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    with (_in_notebook if hasattr(shell, "kernel") else _in_terminal)(total) as advance:
        yield advance


@contextmanager
def _in_notebook(total: int) -> Iterator[Advance]:
    """Plain HTML, for a widget would be saved without its state."""
    display = sys.modules["IPython.display"]
    handle, done = display.display({"text/plain": ""}, raw=True, display_id=True), iter(range(sys.maxsize))

    def advance(words: str) -> None:
        count = next(done)
        bar = f'<progress max="{total}" value="{count}"></progress> {markup.as_text(words)}'
        handle.update({"text/html": f"{bar}: schedule {count + 1} of {max(total, count + 1)}"}, raw=True)

    try:
        yield advance
    finally:
        handle.update({"text/plain": ""}, raw=True)


@contextmanager
def _in_terminal(total: int) -> Iterator[Advance]:
    bars = optional("rich.progress")
    console = bars and optional("rich.console").Console(stderr=True)
    if not console or not console.is_terminal:
        yield lambda words: None
        return
    # With no refreshing thread, the bar takes no time from the kernels.
    with bars.Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=total, completed=-1)
        yield lambda words: bar.update(task, description=words, advance=1, refresh=True)
