"""What each task makes of what the model says."""

import asyncio
import math
import re
import threading

import pytest
from msgspec.structs import replace

from headrace.messages import Job, Logprob, Usage
from headrace_worker.engine.interface import EngineError
from headrace_worker.tasks import graph
from rig.scripted import TOKENIZER, ScriptedEngine, answered, job, saying

QUESTION = "Which is a fruit?\nA. stone\nB. apple\nC. chair\nD. cloud\nAnswer:"
FIXED = QUESTION.replace("cloud", "both A and B")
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


async def vote(script, question=QUESTION, n=5, engine=ScriptedEngine, **more):
    engine = engine(script, **more)
    result = (await answered(job(question, n=n, max_tokens=50), "mmlu", engine)).end
    return result, engine


def offered(generation):
    """The options in a prompt, by their labels."""
    return dict(re.findall(r"^(\w+)\. (.*)", TOKENIZER.decode(generation.prompt), re.MULTILINE))


def naming(option):
    return lambda generation, _: next(f"{label}." for label, it in offered(generation).items() if it == option)


async def test_a_vote_follows_an_option_from_label_to_label_and_stops_once_it_is_decided():
    result, engine = await vote(naming("apple"))
    assert (result.choices[0].text, result.choices[0].details["votes"]) == ("The answer is (B)", {"B": 4})
    assert [(offered(it)["A"], it.sampling.n) for it in engine.generations] == [
        ("stone", 2),
        ("apple", 1),
        ("chair", 1),
    ]
    assert result.usage == Usage(sum(len(it.prompt) for it in engine.generations), 4 * len("B.\0"))


async def test_a_liking_for_one_label_cancels_out():
    result, _ = await vote(lambda *_: "C.")
    assert result.choices[0].details["probabilities"] == dict.fromkeys("ABCD", 0.25)
    assert result.choices[0].text == "The answer is (C)"


class Hesitant(ScriptedEngine):
    """Gives 0.6 to each label that it writes, and 0.3 to the label of the apple."""

    def _advance(self, run, choice):
        chunk = super()._advance(run, choice)
        [token], apple = chunk.tokens, ord(naming("apple")(run.generation, choice)[0])
        top = [(token, math.log(0.9))] if token == apple else [(token, math.log(0.6)), (apple, math.log(0.3))]
        chunk.logprobs = [Logprob(*top[0], [*top, (ord("?"), math.log(0.1))])]
        return chunk


@pytest.mark.parametrize("said", ["C.", "A tree? Hmm. The answer is (C)"])
async def test_votes_are_weighed_by_the_labels_probabilities(said):
    [choice] = (await vote(lambda *_: said, n=4, engine=Hesitant))[0].choices
    assert choice.details["votes"] == dict.fromkeys("ABCD", 1)
    assert choice.details["probabilities"] == pytest.approx({"A": 1 / 6, "B": 1 / 2, "C": 1 / 6, "D": 1 / 6}, abs=1e-6)
    assert choice.text == "The answer is (B)"


async def test_few_samples_turn_many_options_in_even_steps():
    _, engine = await vote(lambda *_: "2.", TEN, n=3)
    assert [len(offered(it)["1"]) for it in engine.generations] == [1, 4, 7]


async def test_options_that_leave_no_room_in_another_order_stay_in_their_own():
    result, engine = await vote(naming("apple"), context=len(QUESTION) + 4)  # only the later ones get a chat template
    assert (result.choices[0].details["votes"], len(engine.generations)) == ({"B": 3}, 1)


async def test_options_that_cite_others_share_one_call_whose_later_samples_cost_nothing():
    result, engine = await vote(saying(["C. " + "chair " * 7, "B.", "apple", "A. " + "stone " * 7, "B. apple"]), FIXED)
    assert (result.choices[0].text, result.choices[0].details["votes"]) == ("The answer is (B)", {"B": 3})
    assert result.usage.completion_tokens == 3 + 6 + 9
    assert (len(engine.generations), engine.runs) == (1, {})
    assert max(position for _, _, position in engine.generated) < 12


async def test_a_tied_vote_goes_to_the_shortest_sample_whatever_arrives_first():
    samples = ["B. apple", "A. stone.", "C.", "A. stone", "C. chair, I think"]
    results = [(await vote(saying(samples), FIXED, shuffle=seed))[0] for seed in range(20)]
    assert results == [results[0]] * 20
    assert results[0].choices[0].text == "The answer is (C)"
    assert list(results[0].choices[0].details["votes"].items()) == [("C", 2), ("A", 2), ("B", 1)]


async def test_a_sample_that_names_no_option_is_made_to_choose_among_the_labels_that_it_saw():
    result, engine = await vote(saying("D. cloud", "Hmm", "B"), n=2)
    assert result.choices[0].details["votes"] == {"D": 2}
    _, turned, forced = engine.generations
    assert TOKENIZER.decode(forced.prompt) == TOKENIZER.decode(turned.prompt) + "Hmm\nThe answer is ("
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


RULED = 'Describe a mill. Use no commas and include the word "weir".'
NO_COMMAS, WEIR = "Use no commas at all.", 'Use the word "weir".'


@pytest.mark.parametrize(
    ("calls", "stands", "unmet"),
    [
        (["A weir."], 0, []),
        (["A weir, too.", "A weir."], 1, []),
        (["Old, slow.", "Old.", "A weir."], 2, []),
        (["Old, slow.", "Old.", "Grey, tall."], 1, [WEIR]),
        (["A weir, too.", "Old.", "Grey, tall."], 0, [NO_COMMAS]),
        (["A weir, too.", "", "A weir " + "".join(f"{n * n} " for n in range(400))], 0, [NO_COMMAS]),
        (["A weir, too.", "A weir with no commas at all.", "A weir. " + LOOP], 0, [NO_COMMAS]),
        (["", "", "A weir."], 2, []),
    ],
    ids=["good", "mended", "second-try", "fewer", "no-fewer", "empty-or-cut-short", "leaks-or-loops", "no-draft"],
)
async def test_a_draft_is_replaced_only_by_a_text_that_breaks_fewer_rules(calls, stands, unmet):
    engine = ScriptedEngine(saying(*calls))
    result = (await answered(job(RULED, max_tokens=1024), "infobench", engine)).end
    details = {"pass": "refinement" if stands else "draft", "unmet": unmet}
    assert (result.choices[0].text, result.choices[0].details) == (calls[stands], details)
    assert len(engine.generations) == len(calls)
    assert result.usage.prompt_tokens == sum(len(generation.prompt) for generation in engine.generations)


async def test_a_rewrite_is_told_every_rule_that_was_broken_so_far_and_is_not_shown_the_draft():
    engine = ScriptedEngine(saying("A weir, too.", "Old.", "A weir."))
    await answered(job(RULED, max_tokens=99), "infobench", engine)
    assert [TOKENIZER.decode(it.prompt) for it in engine.generations[1:]] == [
        f"[user]{RULED}\n\nMost important:\n{demands}[assistant]" for demands in (NO_COMMAS, f"{WEIR}\n{NO_COMMAS}")
    ]


async def test_without_refinement_the_broken_rules_are_still_listed():
    engine = ScriptedEngine(saying("Old."))
    [choice] = (await answered(job(RULED, options={"refine": False}), "infobench", engine)).end.choices
    assert choice.details == {"pass": "draft", "unmet": [WEIR]}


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
