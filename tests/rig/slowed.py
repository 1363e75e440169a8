"""`python -m rig.slowed worker FLAGS`: the real worker, slowed so that a fault can meet a tiny model's jobs."""

import sys
import time

from headrace_cli.main import main
from headrace_worker.engine.backends.cpu.runner import CpuRunner

STEP_SECONDS = 0.02

if __name__ == "__main__":
    launch = CpuRunner.launch
    CpuRunner.launch = lambda runner, spans: time.sleep(STEP_SECONDS) or launch(runner, spans)
    sys.exit(main(sys.argv[1:]))
