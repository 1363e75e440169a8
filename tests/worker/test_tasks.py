"""What each task makes of what the model says."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from headrace.messages import Job, Usage
from headrace_worker.engine.interface import EngineError
from headrace_worker.tasks import graph
from rig.scripted import TOKENIZER, ScriptedEngine, answered, job, saying

QUESTION = "Which is a fruit?\nA. stone\nB. apple\nC. chair\nD. cloud\nAnswer:"
TEN = "Which is largest?\nOptions:\n" + "\n".join(f"{n}. {'x' * n}" for n in range(1, 11)) + "\nAnswer:"
INSTRUCTION = "Describe a water mill in a few plain sentences for a child."
LOOP = "Intro. " + "The wheel turns and the water falls. " * 40


async def test_completion_numbers_its_choices_within_the_request_and_counts_their_tokens():
    engine = ScriptedEngine(saying(["far too long", "ok"]))
    result = (await answered(job("Hello", first_choice=4, n=2, max_tokens=5), "chat", engine)).end
    assert [(it.index, it.task, it.text, it.finish) for it in result.choices] == [
        (4, "chat", "far t", "length"),
        (5, "chat", "ok", "stop"),
    ]
    assert result.usage == Usage(5, 8)
    assert (engine.generations[0].salt, engine.generations[0].priority) == ("acme", 1)


@pytest.mark.parametrize(
    ("error", "told"),
    [(EngineError("out of memory"), "out of memory"), (KeyError("x"), "the completion task failed with KeyError: 'x'")],
)
async def test_a_failure_ends_the_job_with_its_reason(error, told):
    def fail(generation):
        raise error

    engine = ScriptedEngine()
    engine.generate = fail
    assert (await answered(job(), "completion", engine)).end == told


async def test_a_generation_that_ends_early_is_no_answer():
    engine = ScriptedEngine(manual=True)
    running = asyncio.create_task(answered(job(), "completion", engine))
    await asyncio.sleep(0)
    engine.step()
    next(iter(engine.runs)).close()
    assert "had not finished" in (await running).end


async def test_tokens_of_another_tokenizer_are_not_run():
    assert "tokenizer has changed" in (await answered(replace(job(), tokenizer="x"), "chat", ScriptedEngine())).end


async def vote(*calls, shuffle=None, n=5):
    engine = ScriptedEngine(saying(*calls), shuffle=shuffle)
    result = (await answered(job(QUESTION, n=n, max_tokens=50), "mmlu", engine)).end
    return result, engine


async def test_a_vote_stops_once_it_is_decided_and_later_samples_cost_nothing():
    result, engine = await vote(["C. " + "chair " * 7, "B.", "apple", "A. " + "stone " * 7, "B. apple"])
    assert (result.choices[0].text, result.choices[0].details) == ("The answer is (B)", {"votes": {"B": 3}})
    assert result.usage.completion_tokens == 3 + 6 + 9
    assert (len(engine.generations), engine.runs) == (1, {})
    assert max(position for _, _, position in engine.generated) < 12


async def test_a_tied_vote_goes_to_the_shortest_sample_whatever_arrives_first():
    samples = ["D. cloud", "A. stone.", "C.", "A. stone", "C. chair, I think"]
    results = [(await vote(samples, shuffle=seed))[0] for seed in range(20)]
    assert results == [results[0]] * 20
    assert results[0].choices[0].text == "The answer is (C)"
    assert list(results[0].choices[0].details["votes"].items()) == [("C", 2), ("A", 2), ("D", 1)]


async def test_a_sample_that_names_no_option_is_made_to_choose():
    result, engine = await vote(["Hmm", "A. stone", "D. cloud"], "D", n=3)
    assert result.choices[0].details == {"votes": {"D": 2, "A": 1}}
    forced = engine.generations[1]
    assert "".join(map(chr, forced.prompt)) == QUESTION + "Hmm\nThe answer is ("
    assert "".join(map(chr, forced.sampling.allowed)) == "ABCD"


@pytest.mark.parametrize(
    ("question", "said", "label", "share"),
    # In the last two, a text begins with 1 nine times in ten, and with each of 2 to 9 once in a hundred.
    [(QUESTION, "C", "C", 0.9), (TEN, "10", "10", 0.9 * 0.9 / 0.98), (TEN, "1)", "1", 0.9 * 0.99 / 0.98)],
    ids=["letters", "ten", "one"],
)
async def test_score_gives_each_option_its_probability(question, said, label, share):
    engine = ScriptedEngine(saying(said))
    [choice] = (await answered(job(question, options={"method": "score"}), "mmlu", engine)).end.choices
    shares = choice.details["probabilities"]
    assert (choice.text, shares[label], len(engine.generations)) == (f"The answer is ({label})", round(share, 6), 1)
    assert sum(shares.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("calls", "text", "stood"),
    [
        (["A draft.", " Better. "], "Better.", "refinement"),
        (["A draft.", " \n"], "A draft.", "draft"),
        (["A draft.", "".join(f"{n * n} " for n in range(400))], "A draft.", "draft"),
        (["A draft.", LOOP], "A draft.", "draft"),
        (["A draft.", "Here is the improved version: a mill."], "A draft.", "draft"),
        (["A draft.", INSTRUCTION], "A draft.", "draft"),
        ([LOOP, "Redrawn.", ""], "Redrawn.", "draft"),
        (["", "Redrawn.", "Better."], "Better.", "refinement"),
        ([LOOP, LOOP, ""], "Intro. The wheel turns and the water falls", "draft"),
    ],
    ids=["refined", "empty", "cut-short", "loops", "leaks", "echoes", "redrawn", "empty-draft", "redrawn-once"],
)
async def test_which_pass_of_an_open_answer_stands(calls, text, stood):
    engine = ScriptedEngine(saying(*calls))
    write = await answered(job(INSTRUCTION, max_tokens=1024), "infobench", engine)
    [choice] = write.end.choices
    assert (choice.text, choice.details, len(engine.generations)) == (text, {"pass": stood}, len(calls))
    assert not any(entry.visible for entry in write.entries)
    assert write.end.usage.prompt_tokens == sum(len(generation.prompt) for generation in engine.generations)


async def test_a_loop_is_stopped_early_and_its_redraw_is_penalised_and_refined():
    engine = ScriptedEngine(saying(LOOP, "Redrawn.", "Better."))
    await answered(job(INSTRUCTION, max_tokens=1024), "infobench", engine)
    assert len(engine.generated) < 200
    assert [generation.sampling.repetition_penalty for generation in engine.generations] == [1, 1.15, 1]
    refining = TOKENIZER.decode(engine.generations[2].prompt)
    assert refining.startswith("[user]") and "Redrawn." in refining and INSTRUCTION in refining


@pytest.mark.parametrize(("options", "context"), [({"refine": False}, 8192), ({}, 100)], ids=["asked", "no-room"])
async def test_the_refinement_can_be_skipped(options, context):
    engine = ScriptedEngine(saying("A draft."), context=context)
    [choice] = (await answered(job(INSTRUCTION, options=options, max_tokens=20), "infobench", engine)).end.choices
    assert (choice.text, choice.details, len(engine.generations)) == ("A draft.", {"pass": "draft"}, 1)


@pytest.mark.parametrize(("nodes", "on_the_loop"), [(3, True), (600, False)])
async def test_only_a_small_graph_is_solved_on_the_event_loop(monkeypatch, nodes, on_the_loop):
    threads = []
    for name in ("read_graph", "answer"):
        work = getattr(graph, name)
        monkeypatch.setattr(graph, name, lambda it, work=work: threads.append(threading.current_thread()) or work(it))
    text = "".join(f"{n} -> {n + 1}, weight: 2\n" for n in range(nodes)) + f"Find the shortest path from 0 to {nodes}."
    [choice] = (await answered(Job(first_choice=0, text=text), "graph", None)).end.choices
    assert choice.text.endswith(f"a total weight of {2 * nodes}.")
    assert [thread is threading.current_thread() for thread in threads] == [on_the_loop] * 2


@pytest.mark.parametrize(("task", "told"), [("graph", "shortest path"), ("mmlu", "not a multiple-choice question")])
async def test_a_prompt_that_its_task_cannot_read_fails(task, told):
    assert told in (await answered(job("Hello"), task, ScriptedEngine() if task == "mmlu" else None)).end
