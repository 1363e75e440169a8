"""Reads an InspectionRequest from stdin, and writes ModelInfo to stdout or one line of error to stderr."""

import gc
import os
import sys

import msgspec

from headrace_worker.engine.interface import one_line
from headrace_worker.engine.loading.model_info import InspectionRequest


def main() -> None:
    gc.set_threshold(50_000)  # by default, collections take a fifth of the time that importing transformers does
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=InspectionRequest)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries and a model's own code may print
        try:
            from headrace_worker.engine.loading.inspection.reading import inspect_model

            answer.write(msgspec.json.encode(inspect_model(request)))
        except Exception as error:
            print(f"\n{one_line(error)}", file=sys.stderr, flush=True)
            os._exit(1)
    os._exit(0)  # unloading torch takes a second


main()
