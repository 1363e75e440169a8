"""A model's thinking is never a task's answer."""

import json

import pytest
from msgspec.structs import replace

from headrace.messages import Sampling
from headrace.tokenizer import Tokenizer
from headrace_worker.tasks import thinking
from rig.families import FAMILIES, SpeakingEngine, tokenizer_of
from rig.scripted import TEMPLATE, TOKENIZER, ScriptedEngine, answered, job, saying

QUESTION = "Which is a fruit?\nA. stone\nB. apple\nAnswer:"
REASONER = Tokenizer(replace(TOKENIZER.vocabulary, chat_template=TEMPLATE + "<think>\n{# </think> #}"))


def test_a_thought_that_the_template_opens_is_closed():
    assert REASONER.decode(REASONER.encode_instruction("Hi")) == "[user]Hi[assistant]<think>\n\n</think>\n\n"


@pytest.mark.parametrize(("tokenizer", "answer"), [(REASONER, " ends it"), (TOKENIZER, "The tag </think> ends it")])
def test_a_lone_closing_marker_counts_only_from_a_reasoning_model(tokenizer, answer):
    assert thinking.answer_in("The tag </think> ends it", tokenizer) == answer


def test_markers_that_are_special_tokens_are_kept():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {"added_tokens": [{"id": 128, "content": "</think>", "special": True, **flags}]}
    source = json.dumps(json.loads(TOKENIZER.vocabulary.tokenizer_json) | added)
    special = Tokenizer(replace(TOKENIZER.vocabulary, tokenizer_json=source))
    kept = [thinking.with_markers(Sampling(max_tokens=1), it).keep_special for it in (special, TOKENIZER)]
    assert kept == [True, False]


async def test_a_vote_is_read_after_the_thinking():
    engine = ScriptedEngine(saying("<think>The answer is (A)? No.</think>\n\nB."))
    [choice] = (await answered(job(QUESTION, max_tokens=50), "mmlu", engine)).end.choices
    assert choice.details["votes"] == {"B": 1}


async def test_a_sample_that_ends_in_thought_is_made_to_close_it_and_choose():
    engine = ScriptedEngine(saying("<think>The answer is (A), unless it is not", "B"))
    [choice] = (await answered(job(QUESTION, max_tokens=32), "mmlu", engine)).end.choices
    assert choice.details["votes"] == {"B": 1}
    assert TOKENIZER.decode(engine.generations[1].prompt).endswith("unless\n</think>\n\nThe answer is (")


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (["<think>Hmm.</think>\n\nA draft.", "<think>Hmm, the draft is thin.</think>\nBetter."], "Better."),
        (["<think>Hmm.</think>A draft.", "<think>Hmm."], "A draft."),
        (["<think>" + "Hmm, the wheel turns and water falls. " * 40, "Redrawn.", ""], "Redrawn."),
    ],
    ids=["refined", "only-thought", "thought-loops"],
)
async def test_an_open_answer_leaves_out_the_thinking(calls, text):
    engine = ScriptedEngine(saying(*calls))
    [choice] = (await answered(job("Describe a mill.", max_tokens=1024), "infobench", engine)).end.choices
    assert choice.text == text
    assert "Hmm" not in TOKENIZER.decode(engine.generations[-1].prompt)


@pytest.mark.parametrize("name", ["qwen", "mistral", "gemma"])
async def test_a_thought_is_left_out_in_each_familys_form(name):
    engine = SpeakingEngine(tokenizer_of(FAMILIES[name]))
    engine.reply = FAMILIES[name].thought + "A mill."
    asked = replace(job("Describe a mill.", max_tokens=99), tokenizer=engine.tokenizer.digest)
    [choice] = (await answered(asked, "infobench", engine)).end.choices
    assert choice.text == "A mill."
