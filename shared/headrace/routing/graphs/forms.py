"""The form in which a prompt wants its answer."""

import re

from headrace.routing.graphs.problem import AnswerForm, NotUnderstood, excerpt

_DEFAULT_KEYS = ("paths", "weights")
_JSON = re.compile(r"\bjson\b", re.IGNORECASE)
_ANSWERING = re.compile(r"\b(?:answer|return|output|respond|reply|result|response|shortest|cheapest)", re.IGNORECASE)
_DESCRIBING = re.compile(r"\b(?:graph|edges?|network|adjacency|input|data)\b", re.IGNORECASE)
_PATH_KEY = r"(?:shortest_)?(?:path|route)s?"
_WEIGHT_KEY = r"(?:total_)?(?:weight|cost|distance|length|time)s?"
_TEMPLATE = re.compile(
    rf"(?:(?:for example|e\.g\.|such as)[,:]? ?)?\{{\s*+[\"']?{_PATH_KEY}\b"
    rf"(?:[^{{}}]|\{{[^{{}}]{{0,200}}+\}}){{0,300}}+\}}"
)
_KEY = re.compile(r"\b(\w++)[\"']?\s*+:")
_NAMED_KEYS = re.compile(rf"(?:keys|fields):? [\"']?({_PATH_KEY})[\"']?(?:,| and) [\"']?({_WEIGHT_KEY})\b[\"']?")
_LAYOUT = re.compile(rf"(?:(?:paths|routes) (?=\w+[he] ))?{_PATH_KEY} {_WEIGHT_KEY}")


def _asks_for_json(text: str) -> bool:
    """JSON may also be what the graph is written in."""
    for found in _JSON.finditer(text):
        before = re.split(r"[.?!\n]", text[max(0, found.start() - 120) : found.start()])[-1]
        after = re.split(r"[.?!\n:]", text[found.end() : found.end() + 20])[0]
        introduces_data = text[found.end() : found.end() + 12].lstrip(":) \n").startswith(("{", "["))
        if _DESCRIBING.search(after) or (_DESCRIBING.search(before[-30:]) and introduces_data):
            continue
        if _ANSWERING.search(before) or not (_DESCRIBING.search(before) or introduces_data):
            return True
    return False


def answer_form(text: str) -> tuple[AnswerForm, tuple[str, ...], str]:
    """The form, its JSON keys, and the text without the template that gave them."""
    if "submit_paths" in text:
        return "call", _DEFAULT_KEYS, text
    if found := _TEMPLATE.search(text):
        keys = tuple(dict.fromkeys(_KEY.findall(found[0])))
    elif not _asks_for_json(text):
        return "sentence", _DEFAULT_KEYS, text
    elif found := _NAMED_KEYS.search(text):
        keys = found.groups()
    else:
        return "json", _DEFAULT_KEYS, text
    if not _LAYOUT.fullmatch(" ".join(keys)):
        raise NotUnderstood(f"cannot fill in the answer template {excerpt(found[0])}")
    return "json", keys, text[: found.start()] + text[found.end() :]
