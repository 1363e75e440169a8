"""Checks for thirteen kinds of instruction in IFEval (Zhou et al.), by their ids and arguments in the data.

They are strict: the reply is judged as it stands. They never read the prompt, and share nothing with the task's rules.
The two checks of letter case do not also ask that the reply be in English, as IFEval's own do.
"""

import json
import re
from collections.abc import Callable
from typing import Any


def _is_json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json)?|```\Z", "", reply, flags=re.IGNORECASE))
    except ValueError:
        return False
    return True


def _has_frequency(reply: str, keyword: str, frequency: int, relation: str) -> bool:
    enough = reply.lower().count(keyword.strip().lower()) >= frequency
    return {"at least": enough, "less than": not enough}[relation]


def _has_postscript(reply: str, postscript_marker: str) -> bool:
    return re.search(re.escape(postscript_marker).replace(r"\.", r"\.\s?"), reply, re.IGNORECASE) is not None


CHECKS: dict[str, Callable[..., bool]] = {
    "change_case:english_capital": str.isupper,
    "change_case:english_lowercase": str.islower,
    "detectable_content:number_placeholders": lambda reply, num_placeholders: (
        len(re.findall(r"\[.*?\]", reply)) >= num_placeholders
    ),
    "detectable_content:postscript": _has_postscript,
    "detectable_format:json_format": _is_json,
    "detectable_format:number_bullet_lists": lambda reply, num_bullets: (
        sum(re.match(r"\s*(?:-|\*[^*])", line) is not None for line in reply.splitlines()) == num_bullets
    ),
    "detectable_format:title": lambda reply: any(title.strip("<> ") for title in re.findall(r"<<(.+)>>", reply)),
    "keywords:existence": lambda reply, keywords: all(word.lower() in reply.lower() for word in keywords),
    "keywords:forbidden_words": lambda reply, forbidden_words: (
        not any(re.search(rf"\b{re.escape(word)}\b", reply, re.IGNORECASE) for word in forbidden_words)
    ),
    "keywords:frequency": _has_frequency,
    "punctuation:no_comma": lambda reply: "," not in reply,
    "startend:end_checker": lambda reply, end_phrase: reply.strip('"').lower().endswith(end_phrase.strip().lower()),
    "startend:quotation": lambda reply: len(reply) > 1 and reply[0] == reply[-1] == '"',
}


def passes(row: dict[str, Any], reply: str) -> list[bool]:
    """Whether the reply follows each of the row's instructions. An empty reply follows none."""
    reply = reply.strip()
    return [
        bool(reply) and CHECKS[kind](reply, **{name: value for name, value in given.items() if value is not None})
        for kind, given in zip(row["instruction_id_list"], row["kwargs"], strict=True)
    ]
