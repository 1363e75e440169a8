"""A chat that asks for its labels' probabilities: its reply, its labels' tokens, and what is refused."""

import pytest
import tokenizers
from msgspec.structs import replace
from tokenizers import models, normalizers, pre_tokenizers

from headrace.messages import Vocabulary
from headrace.requests.constraints.labels import spell_labels
from headrace.requests.errors import ApiError
from headrace.requests.request import ChatRequest, OutputFormat
from headrace.tokenizer import Tokenizer
from rig.scripted import TEMPLATE, TOKENIZER, ScriptedEngine, saying

ASKED = {"guided_choice": ["no", "yes", "no", "yes!"], "confidence": True}


async def test_each_choice_has_the_winner_and_every_probability_whole_or_streamed(deployment):
    client = await deployment.whole(engine := ScriptedEngine(saying("yes.")))
    weights = {"no": 0.01**2, "yes": 0.9**3 * 0.99, "yes!": 0.9**3 * 0.01}
    expected = {label: round(weight / sum(weights.values()), 6) for label, weight in weights.items()}
    reply = await client.chat(**ASKED, n=2, max_tokens=1)
    found = [(it["index"], it["message"]["content"], it["confidence"], it["probabilities"]) for it in reply["choices"]]
    assert found == [(index, "yes", expected["yes"], expected) for index in (0, 1)]
    assert len(engine.generations) == 1

    events = await client.events("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **ASKED)
    first, last = (data["choices"][0] for _, data in events)
    assert (first["delta"]["content"], last["finish_reason"], last["probabilities"]) == ("yes", "stop", expected)
    assert (await client.chat(guided_choice=["only one"], confidence=True))["choices"][0]["confidence"] == 1


async def test_a_thought_is_closed_before_the_labels(deployment):
    engine = ScriptedEngine(saying("yes"))
    engine.tokenizer = Tokenizer(replace(TOKENIZER.vocabulary, chat_template=TEMPLATE + "<think>\n{# </think> #}"))
    engine.card = replace(engine.card, tokenizer=engine.tokenizer.digest)
    client = await deployment.whole(engine)
    reply = await client.chat(**ASKED, chat_template_kwargs={"enable_thinking": False})
    assert reply["choices"][0]["message"]["content"] == "yes"
    assert TOKENIZER.decode(engine.generations[0].prompt).endswith("<think>\n\n</think>\n\n")


async def test_what_cannot_be_scored_is_refused_by_name(deployment):
    client = await deployment.whole(ScriptedEngine(context=100))
    for fields, param, words in [
        ({"guided_choice": None}, "confidence", "needs the labels"),
        ({"guided_choice": None, "guided_regex": "a|b"}, "confidence", "needs the labels"),
        ({"guided_choice": ["a", ""]}, "guided_choice", "1 to 256 characters"),
        ({"guided_choice": ["a" * 257]}, "guided_choice", "1 to 256 characters"),
        ({"guided_choice": ["a" * 90]}, "guided_choice", "maximum context length"),
        ({"guided_choice": [*map(str, range(257))]}, "guided_choice", "257 labels"),
        ({"logprobs": True}, "logprobs", "with confidence"),
        ({"logit_bias": {"70": 1}}, "logit_bias", "with confidence"),
        ({"tools": [{"type": "function", "function": {"name": "now"}}]}, "tools", "with confidence"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "with confidence"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs", "with confidence"),
    ]:
        error = (await client.chat(400, **ASKED | fields))["error"]
        assert error["param"] == param and words in error["message"], error
    assert (await client.ask(expect=400, prompt="Hi", task="chat", **ASKED))["error"]["param"] == "confidence"


def test_a_label_is_tokenized_as_text_that_follows_the_prompt():
    pieces = [*"▁\nab<>/s1", "▁a"]
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")]))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["</s>"])
    tokenizer = Tokenizer(Vocabulary(tokenizer_json=backend.to_str(), chat_template=TEMPLATE))

    def spelled(prompt, *labels):
        request = ChatRequest(messages=[], format=OutputFormat("choice", choices=[*labels]))
        return [[*map(backend.id_to_token, tokens)] for tokens in spell_labels(request, tokenizer, prompt, room=9)]

    assert spelled("[/INST]", "ab") == [["▁a", "b"]]
    assert spelled("assistant\n", "ab", "a</s>") == [["a", "b"], [*"a</s>"]]
    with pytest.raises(ApiError, match="cannot tell the labels '1' and '¹' apart"):
        spelled("\n", "1", "¹")
