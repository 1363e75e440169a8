"""CONTRIBUTING.md is true: in a copy of the source, one file and one line each add a task and an engine."""

import os
import re
import shutil
from pathlib import Path

import httpx
import pytest

from rig.deployment import PYTHONPATH
from rig.stack import PATIENCE, Stack
from rig.toy import MODEL, toy_text

ROOT = Path(__file__).parents[2]
REVERSE = """
from headrace.messages import Choice, Result

async def run(job):
    return Result([Choice(index=job.first_choice, task="reverse", text=job.text[::-1], finish="stop")])
"""


def extended(copy: Path) -> dict[str, str]:
    """The environment in which the copy runs."""
    folders = [str(shutil.copytree(ROOT / name, copy / name)) for name in ("shared", "services")]
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    [task] = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    task_line, engine_line = re.findall(r"```text\n(.*?)```", guide, re.DOTALL)
    (copy / "services/headrace_worker/tasks/headline.py").write_text(task)
    (copy / "services/headrace_worker/tasks/reverse.py").write_text(REVERSE)
    (copy / "services/headrace_worker/engine/mine.py").write_text("from rig.toy import load_toy as load_mine")
    registry = copy / "shared/headrace/registry.py"
    reverse_line = 'Task("reverse", run="headrace_worker.tasks.reverse:run", needs=None),\n'
    for opening, line in {"\nregister(\n": task_line + reverse_line, "\nENGINES = {\n": engine_line}.items():
        registry.write_text(registry.read_text().replace(opening, opening + line))
    return {"PYTHONPATH": os.pathsep.join([*folders, PYTHONPATH])}


@pytest.mark.usefixtures("needs_redis")
def test_a_new_task_answers_on_a_new_engine(stack: Stack, tmp_path: Path) -> None:
    serve = stack.serve(extended(tmp_path / "copy"), model=MODEL, engine="mine").ready()

    def ask(**body: object) -> list[tuple[str, str]]:
        reply = httpx.post(f"{serve.url}/completions", json=body, timeout=PATIENCE, trust_env=False)
        assert reply.status_code == 200, reply.text
        return [(choice["task"], choice["text"]) for choice in reply.json()["choices"]]

    answer = toy_text("[user]Graph: what is a weir?[assistant]", 9)
    headline = toy_text(f"[user]Write a headline for this:\n\n{answer}[assistant]", 9)
    both = [("headline", f"{headline}\n\n{answer}")] * 2
    assert ask(task="headline", prompt="Graph: what is a weir?", max_tokens=9, n=2) == both
    assert ask(task="reverse", prompt=["weir", "mill"]) == [("reverse", "riew"), ("reverse", "llim")]
    serve.terminate()
