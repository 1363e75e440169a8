import re
from pathlib import Path

from headrace.protocols.openai.bodies import NOT_OFFERED, ChatBody, CompletionBody

DOCS = Path(__file__).parents[2] / "docs"


def test_the_docs_name_every_field():
    named = set(re.findall(r"`(\w+)", (DOCS / "parameters.md").read_text()))
    assert {*CompletionBody.__struct_fields__, *ChatBody.__struct_fields__, *NOT_OFFERED} - named == set()
