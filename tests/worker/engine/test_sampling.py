from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace.messages import Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.detokenizer import Detokenizer, Stops
from headrace_worker.engine.sampling.draw import Draw, draw, key_for
from rig.tiny import EOS, tiny_tokenizer

LOGITS = np.array([2.0, 0.5, 1.5, -1.0, 1.0, 0.0, -30.0], np.float32)
TOKENIZER = Tokenizer(Vocabulary(tokenizer_json=tiny_tokenizer().backend_tokenizer.to_str()))


@pytest.mark.parametrize(
    ("filters", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 3, "top_p": 0.82}, [TopKLogitsWarper(3), TopPLogitsWarper(0.82)]),
    ],
)
def test_draws_have_the_distribution_that_transformers_samples(filters, warpers):
    scores = torch.tensor(LOGITS[None]) / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    counts = Counter(draw(LOGITS, Draw(key_for(1, 0, 0, position), 0.8, **filters)) for position in range(4000))
    assert set(counts) == set(np.flatnonzero(expected > 1e-9))
    assert [counts[token] / 4000 for token in range(len(LOGITS))] == pytest.approx(expected, abs=0.025)


@settings(derandomize=True, deadline=None)
@given(st.text("abé水🌊", max_size=12), st.lists(st.text("abé水", min_size=1, max_size=3), max_size=3))
def test_streamed_text_is_the_text_up_to_its_first_stop_string(text, stops):
    detokenizer, pieces = Detokenizer(TOKENIZER, TOKENIZER.encode("so:"), Stops(stops), False), []
    for token in TOKENIZER.encode(text):
        pieces += detokenizer.add([token])
        if detokenizer.stops.stopped:
            break
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(pieces) + detokenizer.stops.flush() == (text[: min(found)[1]] if found else text)
    assert bool(detokenizer.stops.stopped) == bool(found)


SOME_TOKENS = st.lists(st.sampled_from([0, EOS, *TOKENIZER.encode("a é水🌊")]), max_size=40)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(SOME_TOKENS, SOME_TOKENS, st.integers(0, 40), st.booleans())
def test_a_table_of_pieces_gives_what_decoding_does_even_for_broken_bytes(prompt, tokens, cut, keep_special):
    assert TOKENIZER.is_byte_level
    quick, slow = (Detokenizer(TOKENIZER, prompt, Stops(()), keep_special) for _ in range(2))
    slow._piece = lambda token: ""
    assert quick.add(tokens[:cut]) + quick.add(tokens[cut:]) == [slow.add([token])[0] for token in tokens]
