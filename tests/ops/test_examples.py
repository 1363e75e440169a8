"""What `make demo` runs."""

import json
import re
import sys
from pathlib import Path

from rig.stack import LOADING_PATIENCE, MODEL, Stack

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_answers_each_prompt_by_its_task(stack: Stack) -> None:
    flags = ["--model", MODEL, "--infobench-max-tokens", "12", "--mmlu-max-tokens", "12", "--kv-cache-mb", "128"]
    demo = stack.run("demo", [sys.executable, str(EXAMPLES / "demo.py"), *flags])

    assert demo.wait(LOADING_PATIENCE) == 0
    tasks = re.findall(r"^\[(\w+)[^]]*\] \S", demo.output, re.MULTILINE)
    assert tasks == ["graph", "mmlu", "infobench"] * 2 + ["graph", "chat"]
    assert json.dumps({"paths": [[0, 2, 1, 3]], "weights": [6]}) in demo.output
    assert "no path" in demo.output


def test_the_frames_example_gives_typed_columns_and_confidences(served, stack: Stack, tmp_path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)
    env = {"HEADRACE_URL": served.url, "XDG_CACHE_HOME": str(tmp_path)}
    example = stack.run("frames", [sys.executable, str(EXAMPLES / "frames.py")], env=env)

    assert example.wait(LOADING_PATIENCE) == 0
    assert re.search(r"4 answered.* 0104 .*price +int64\s+wants_refund +bool", example.output, re.DOTALL)
    assert len(re.findall(r"(?:Positive|Negative) +0\.[5-9]", example.output)) == 3
