"""A progress bar, on a terminal's standard error or in a notebook. Anywhere else nothing is shown."""

import html
import shutil
import sys
import time
from typing import Any

# Short jobs, of which a loop may run thousands, get no bar.
_DELAY = 0.5
_INTERVAL = 0.2


class Bar:
    def __init__(self, total: int | None) -> None:
        """`total` is the number of prompts, for a job that does not know it."""
        self._total = total
        self._due = time.monotonic() + _DELAY
        # The activity that is shown, and the time and the count at which it was first seen.
        self._start: tuple[str, float, int] | None = None
        self._display: Any = None
        self._is_on_terminal = False

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, activity: str, unit: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        self._due = now + _INTERVAL
        if self._start is None or self._start[0] != activity:
            self._start = (activity, now, done)
        total = total or (self._total if unit == "prompts" else None)
        counts = [f"{count / 2**20:,.0f}" if unit == "bytes" else f"{count:,}" for count in (done, total or 0)]
        text = f"{'/'.join(counts) if total else counts[0]} {'MiB' if unit == 'bytes' else unit}"
        if total and total > done > self._start[2]:
            seconds = round((total - done) * (now - self._start[1]) / (done - self._start[2]))
            text += f", {seconds // 60}:{seconds % 60:02} left"
        share = min(done / total, 1.0) if total else None
        if _is_in_notebook():
            value = "" if share is None else f' value="{share:.3f}"'
            self._draw_html(f"<progress{value}></progress> {html.escape(f'{activity} {text}'.strip())}")
        elif sys.stderr is not None and sys.stderr.isatty():
            bar = "" if share is None else ("#" * round(30 * share)).ljust(30, "-")
            line = " ".join(filter(None, (activity, bar, text)))
            self._draw_line(line[: max(shutil.get_terminal_size().columns, 20) - 1])

    def clear_line(self) -> None:
        """Makes way for the user's own output on a terminal."""
        if self._is_on_terminal:
            self._draw_line("")

    def close(self) -> None:
        self.clear_line()
        if self._display is not None:
            self._draw_html("")

    def _draw_line(self, line: str) -> None:
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        self._is_on_terminal = bool(line)

    def _draw_html(self, markup: str) -> None:
        from IPython.display import HTML, display

        if self._display is None:
            self._display = display(HTML(markup), display_id=True)
        else:
            self._display.update(HTML(markup))


def _is_in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
