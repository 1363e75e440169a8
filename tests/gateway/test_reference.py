import re
from pathlib import Path

from headrace.protocols.openai.bodies import NOT_OFFERED, ChatBody, CompletionBody

DOCS = Path(__file__).parents[2] / "docs"


def named_in(page):
    return set(re.findall(r"`(\w+)", (DOCS / page).read_text()))


def test_the_docs_name_every_field_that_is_offered():
    offered = {*CompletionBody.__struct_fields__, *ChatBody.__struct_fields__} - {*NOT_OFFERED}
    assert offered - named_in("parameters.md") == set()


def test_the_docs_name_every_field_that_is_refused():
    assert {*NOT_OFFERED} - named_in("unsupported.md") == set()
