"""A real model's confidences, against probabilities that are worked out with plain transformers."""

import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rig.stack import MODEL, wait_for

TOLERANCE = 0.01
CASES = {
    "one token each": ("Is this review positive or negative? The soup was fine.", ["Positive", "Negative", "Yes"]),
    "several tokens": ("What is the capital of Australia?", ["Canberra", "Sydney", "Melbourne", "Wollongong", "東京"]),
    "a common start": ("Is a tomato a fruit?", ["Yes, a tomato is", "Yes, it is", "Yes, tomatoes are"]),
    "prefixes": ("Name the largest city in the USA. Only the name.", ["New York City", "New", "New York", "Chicago"]),
}


def body_of(case):
    question, labels = CASES[case]
    return {"messages": [{"role": "user", "content": question}], "guided_choice": labels, "confidence": True}


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def reference():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @torch.inference_mode()
    def begins_with(prompt, label):
        start, tokens = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(prompt + label))
        rows = model(tokens[None]).logits[0, start - 1 : -1].double().softmax(-1)
        return rows.gather(1, tokens[start:, None]).prod().item()

    def probabilities(case):
        prompt = tokenizer.apply_chat_template(body_of(case)["messages"], add_generation_prompt=True, tokenize=False)
        weights = {label: begins_with(prompt, label) for label in CASES[case][1]}
        if case == "prefixes":
            weights["New"] -= weights["New York"]
            weights["New York"] -= weights["New York City"]
        return {label: weight / sum(weights.values()) for label, weight in weights.items()}

    return probabilities


def ask(client, case):
    return client.chat.completions.create(model=MODEL, messages=[], extra_body=body_of(case)).choices[0]


@pytest.mark.parametrize("case", CASES)
def test_probabilities_are_those_of_transformers(client, reference, case):
    choice, expected = ask(client, case), reference(case)
    assert sorted(expected.values())[-2] > 2 * TOLERANCE  # or the comparison would prove little
    assert choice.probabilities == pytest.approx(expected, abs=TOLERANCE)
    assert choice.message.content == max(expected, key=expected.get)
    assert choice.confidence == choice.probabilities[choice.message.content]


def test_a_batch_gives_the_same_numbers(client):
    lines = "".join(json.dumps({"custom_id": case, "body": body_of(case)}) + "\n" for case in CASES)
    file = client.files.create(file=lines.encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    output = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id, "the batch to end", every=0.2)
    rows = map(json.loads, client.files.content(output).text.splitlines())
    found = {row["custom_id"]: row["response"]["body"]["choices"][0]["probabilities"] for row in rows}
    assert found == {case: ask(client, case).probabilities for case in CASES}
