"""`python -m rig.dying worker FLAGS`: the real worker, which is killed as soon as Redis has one more journal entry."""

import os
import signal

from msgspec.structs import replace

from headrace_cli.main import main
from headrace_worker.journal import Journal

if __name__ == "__main__":
    unwritten = Journal.unwritten

    def one_entry(journal):
        write = unwritten(journal)
        return replace(write, entries=write.entries[:1], end=None) if write.entries else write

    def die(journal, write):
        if write.entries:
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.unwritten, Journal.written = one_entry, die
    main()
