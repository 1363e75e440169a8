"""The example as an installed package, and each kind of call, on real models."""

import json
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

from headrace import Client
from rig.archive import archive
from rig.deployment import PYTHONPATH
from rig.stack import HEADRACE, LOADING_PATIENCE, MODEL, clean_environment

EXAMPLE = Path(__file__).parents[3] / "examples/summarise"
LOOKUP = """
import headrace, pydantic

class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)

@headrace.task("lookup")
async def lookup(question: str, context):
    facts = ["Mills grind corn.", "Paris is the capital of France."]
    [vector] = await context.embed([question])
    best = facts[(await context.rerank(question, facts))[0].index]
    city = await context.chat(f"{best} {question} Reply in JSON.", schema=City, stream=True)
    solved = await context.ask("Edges: A -> B: 4. What is the shortest path from A to B?")
    return len(vector), best, city, solved.choices[0].task
"""


def test_the_installed_example_and_every_kind_of_call(needs_redis, stack, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)]
    subprocess.run(build, cwd=EXAMPLE, check=True, capture_output=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "lookup.py").write_text(LOOKUP)
    models = {"embedding_model": "sentence-transformers/all-MiniLM-L6-v2"}
    models |= {"rerank_model": "cross-encoder/ms-marco-MiniLM-L6-v2", "kv_cache_mb": 128}
    with archive() as (url, keys):
        env = {"PYTHONPATH": f"{tmp_path / 'site'}:{PYTHONPATH}", "ARCHIVE_URL": url}
        serve = stack.serve(env, task_modules=tmp_path / "lookup.py", **models).ready()
        with Client(serve.url) as client:
            document = {"text": "The old mill was restored last year. " * 5, "part_characters": 100}
            summary = client.ask(document, task="summarise", temperature=0)
            found = client.ask("What is the capital of France?", task="lookup", temperature=0)
    assert (len(summary.output["points"]), len(keys), summary.output["archive_id"] > 0) == (2, 1, True)
    assert summary.output["tone"] in ("positive", "neutral", "negative")
    assert summary.raw["system_fingerprint"]
    assert found.output == [384, "Paris is the capital of France.", json.loads(found.text), "graph"]
    serve.terminate()


def test_a_run_on_its_own_stack(needs_redis, tmp_path):
    (tmp_path / "in.csv").write_text("prompt\n12\n")
    flags = ["--task", "misbehave", "--task-modules", "rig.workflows", "--tasks", "custom", "--model", MODEL]
    command, env = [*HEADRACE, "run", "in.csv", "-o", "out.jsonl", *flags], clean_environment(PYTHONPATH=PYTHONPATH)
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=LOADING_PATIENCE)
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == "12"
