"""`python -m rig.launcher GATE worker FLAGS`: the real worker, with its engine behind a gate.

The model "scripted" is `rig.toy`. COMPLETION_VERSION in the environment stands for another release of that task,
and FINGERPRINT is the toy's.
"""

import os
import sys
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from headrace.registry import TASKS
from headrace.settings.worker import WorkerSettings
from headrace_cli.flags import export_flags, load
from headrace_worker.engine.interface import EngineConfig
from headrace_worker.main import load_engine, run
from rig.gate import Gate, GatedEngine
from rig.toy import MODEL, load_toy


def main() -> None:
    def gated(config: EngineConfig) -> GatedEngine:
        engine = load_toy(config) if config.model == MODEL else load_engine(config)
        return GatedEngine(engine, Gate(Path(sys.argv[1])))

    if version := os.environ.get("COMPLETION_VERSION"):
        TASKS["completion"] = replace(TASKS["completion"], version=int(version))
    export_flags(ArgumentParser(), sys.argv[3:], WorkerSettings)
    run(load(WorkerSettings), gated)


if __name__ == "__main__":
    main()
