"""Where `status --watch` draws: a terminal that is redrawn in place, or a pipe that gets one frame after another."""

import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from headrace_cli.operate.frame import Line

# The alternate screen, with no cursor and no wrapping; and all that undone.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_STYLES = {"title": "\x1b[1m", "heading": "\x1b[2m", "warning": "\x1b[1;33m"}
_GLYPHS, _IN_ASCII = "▁▂▃▄▅▆▇█░…", "_.,:-=+#.~"
_BOUNDLESS = 10_000


class Pipe:
    def size(self) -> tuple[int, int]:
        return _BOUNDLESS, _BOUNDLESS

    def show(self, lines: Sequence[Line]) -> None:
        _write("".join(f"{line.text}\n" for line in lines) + "\n")


class Terminal(Pipe):
    def size(self) -> tuple[int, int]:
        columns, height = shutil.get_terminal_size()
        return max(columns - 1, 1), height  # erasing the rest of a full line would take its last character

    def show(self, lines: Sequence[Line]) -> None:
        """In one write, and over the old text: to clear the screen first is what flickers."""
        styles = {} if os.environ.get("NO_COLOR") else _STYLES
        drawn = (f"{styles[style]}{text}\x1b[m" if style in styles else text for text, style in lines)
        _write("\x1b[H" + "\x1b[K\r\n".join(drawn) + "\x1b[J")


@contextmanager
def screen() -> Iterator[Pipe]:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb" or os.name != "posix":
        yield Pipe()
        return

    def suspend(*_: object) -> None:
        _write(_LEAVE)
        os.kill(os.getpid(), signal.SIGSTOP)
        _write(_ENTER)

    before = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, signal.default_int_handler),
        signal.SIGTSTP: signal.signal(signal.SIGTSTP, suspend),
    }
    try:
        _write(_ENTER)
        yield Terminal()
    finally:
        _write(_LEAVE)
        for number, handler in before.items():
            signal.signal(number, handler)


def _write(text: str) -> None:
    """Straight to the file, since a signal's handler writes too and a buffer cannot be entered twice."""
    encoding = sys.stdout.encoding
    if _GLYPHS.encode(encoding, "ignore").decode(encoding) != _GLYPHS:
        text = text.translate(str.maketrans(_GLYPHS, _IN_ASCII))
    data = text.encode(encoding, "replace")
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]
