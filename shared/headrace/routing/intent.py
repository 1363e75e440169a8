"""Judges whether a list in a prompt is offered to choose from, or is the matter or the steps of an instruction."""

import re

ANSWER_SLOT = re.compile(
    r"[\s#]*+(?:(?:the |final |correct |your )*+answer(?: is)?|A)\s*+[:?]?\s*+\(?\s*+"
    r"(?:let(?:['\u2019]s| us| me) [^\n]{1,80}+)?",
    re.IGNORECASE,
)
UNFINISHED = re.compile(r"(?:\b(?:is|are|was|were|by|of|in|to|as|called|the)|=):?$|\.\.\.$")
_A_LETTER = r"\b(?:the|a|one|single) (?:option |capital |(?:lower|upper)[ -]?case )?letter\b(?! to| of [^t]| for| from)"
_CUE = re.compile(
    r"multiple[- ]choice|the answer is|\b(?:options|choices|answers)(?: are)?\s*+:|\b(?:which|one|all|none) of "
    r"(?:the following|these)|\b(?:choose|select|pick) (?:one\b|from\b|the (?:best|correct|right|most))|\bcorrect "
    r"(?:answer|option|choice)|\btrue or false\b|" + _A_LETTER,
    re.IGNORECASE,
)
_OPTIONS_HEADING = re.compile(r"\b(?:options|choices)(?: are)?\s*+:\Z", re.IGNORECASE)
_MATERIAL_HEADING = re.compile(
    r"\b(?:references|sources|citations|documents|passages|context|results|steps|rules|requirements|constraints|"
    r"conditions|instructions|facts|premises|clues|hints|notes|examples|edges|adjacency list|system|equations)"
    r"(?: are)?(?: as follows)?\s*+:\Z",
    re.IGNORECASE,
)
_MULTIPLE_CHOICE = re.compile(r"multiple[- ]choice", re.IGNORECASE)
_ORDER = re.compile(
    r"(?:^|[.:!?\n]\s)\s{0,4}(?:please |(?:can|could|would) you (?:please )?)?(?:write|compose|draft|create|generate|"
    r"make|design|summari[sz]e|translate|rewrite|edit|extract|explain|describe|discuss|compare|list|rank|sort|"
    r"order|rate|evaluate|analy[sz]e|proofread|implement|develop|plan|suggest|outline|improve|fix|convert|"
    r"define|cover|brainstorm|(?:give me|provide) (?:an?|some)(?! answer)|tell me (?:an?|about)|"
    r"help|answer (?:these|each|all|both|the following questions))\b"
    r"|\b(?:each of (?:these|the following)(?! (?:is|are)\b)|pros and cons|differences? between|in common)\b"
    r"|\btrade-?offs (?:of|between) these\b|\bwith these\?",
    re.IGNORECASE,
)
_AUTHORING = re.compile(
    r"(?:^|[.:!?,]\s|\n|\b(?:please|you(?: to)?|me|now|and|(?:task|job) is to) )"
    r"(?:write|create|generate|make|compose|design|draft|translate|rewrite|proofread|turn)\b"
    r"(?:(?!answer)[^.\n]){0,40}\b(?:questions?|quiz|exam|test|survey)\b",
    re.IGNORECASE,
)
# A length, a genre or a style, none of which a label could have. A short explanation of the choice is not prose.
_PROSE = re.compile(
    r"(?:\byour (?:\w++ )?(?:answer|reply|response|choice)|(?:^|[.!?,]\s|\n|\b(?:and|then|please) )"
    r"(?:answer|reply|respond|explain|justify|argue|defend|discuss|write|compose|use|include))\b[^.?!\n]{0,100}?"
    r"\b(?<!the )(?<!this )(?<!following )(?<!given )(?<!above )"
    r"(?:paragraphs?|essay|poem|story|song|haiku|limerick|blog|e-?mail|speech|bullet points|sections|in detail|"
    r"at length|(?:[1-9]\d++|hundred)[+ -]++words?|(?:[3-9]|\d\d++|three|four|five|several) sentences|lower ?case|"
    r"capital letters|commas|postscript|keywords?|in the (?:style|voice) of)\b"
    r"|\b(?:in|give|provide)(?: me)? an? \w++-(?:paragraph|(?<=\d\d-)word)\b",
    re.IGNORECASE,
)
_LABEL_ASKED = re.compile(f"the answer is|{_A_LETTER}", re.IGNORECASE)
_ABOUT_THE_LIST = re.compile(
    r"\bwhich (?:one|of|is|was|do|would)\b|\b(?:answer|option|choice|correct|explain|why\?|think)", re.IGNORECASE
)
_PRESENTING = re.compile(
    r"\b(?:here (?:are|is)|(?:following|these) (?:\w++ )?(?:data|sentences|texts|steps|points|items|rules|tasks)|steps:"
    r"|requirements|agenda|my|I (?:have|need|want)|include|output|format)\b",
    re.IGNORECASE,
)
CHOOSING = re.compile(r"\b(?:which|what|who|whom|where|when|how (?:many|much|long|far|old))\b", re.IGNORECASE)


def _last_sentence(text: str) -> str:
    return re.split(r"[.!?]\s|\n", text[-300:])[-1]


def _called_multiple_choice(text: str) -> bool:
    """Whether `text` says that it sets a multiple-choice question, rather than asking for writing about one."""
    found = _MULTIPLE_CHOICE.search(text)
    if found is None:
        return False
    lead = _last_sentence(text[: found.start()])
    return "answer" in lead.lower() or not (_ORDER.search(lead) or _AUTHORING.search(f"{lead}question"))


def _is_material(stem: str, options: list[str], after: str, lettered: bool) -> bool:
    """Whether the list is what the prompt works from: it is headed as such, or another question follows it."""
    heading = _last_sentence(stem)
    if _MATERIAL_HEADING.search(heading) and not _CUE.search(heading) and not (lettered and heading.count(" ") > 1):
        return True
    if sum(option.endswith("?") for option in options) > 1 and not (lettered and _CUE.search(stem)):
        return True
    asked = re.search(r"(?im)^[^\n]*\?|^(?:Q:|question:|#++ question$)\s*+[^.\n]*+", after)
    return bool(asked and not _ABOUT_THE_LIST.search(asked[0]))


def asks_to_choose(before: str, options: list[str], after: str, lettered: bool) -> bool:
    """Whether `options`, with the text `before` and `after` them, are offered to choose one from."""
    stem = before[-1_500:].strip()
    if not all(options) or len(after) > 400:
        return False
    slot = bool(ANSWER_SLOT.fullmatch(after.rstrip().rpartition("\n")[2]))
    if _OPTIONS_HEADING.search(stem) and slot:
        return True
    if _is_material(stem, options, after, lettered):
        return False
    if _called_multiple_choice(f"{before}\n{after}"):
        return True
    instructions = f"{stem[-400:]}\n{after.strip()}"
    if _AUTHORING.search(stem) or (_PROSE.search(instructions) and not _LABEL_ASKED.search(f"{stem}\n{after}")):
        return False
    if lettered and slot and "?" not in options[-1] and max(map(len, options)) <= 40:
        return True
    ordered = bool(_ORDER.search(stem, max(0, len(stem) - 400)))
    if lettered and re.search(r"(?i)(?:^|[.:!?\n]\s)which\b[^.?\n]*+\?$", stem[-400:]):
        ordered = False  # "Explain your reasoning. Which...?"
    # "Evaluate 3 + 4." has its own matter, so bare figures after it are answers.
    figures = len(options) > 2 and not any(re.search(r"[A-Za-z]{3}", option) for option in options)
    if lettered and figures and re.search(r"\d[^:\n]*\.$", stem[-200:]):
        return True
    if _CUE.search(stem) or _CUE.search(after):
        return not ordered or (lettered and (slot or "?" in stem[-400:] or "answer is" in stem))
    if ordered or (sum(bool(_ORDER.match(option)) for option in options) > 1 and not stem.endswith("?")):
        return False
    if slot:
        return True
    if after.strip() and not (lettered and re.search(r"(?i)\byour answer\b", after)):
        asked = stem.endswith("?") and re.search(r"(?i)\b(?:answer|explain|reason|think)", after)
        return lettered and bool(asked or re.match(r"(?i)\s*+which\b", after))
    if stem.endswith("?"):
        return lettered or bool(CHOOSING.search(re.split(r"[.\n] ?", stem[-300:])[-1]))
    if "__" in stem or UNFINISHED.search(stem) or "?" in stem[-100:]:
        return lettered
    # Otherwise a stem that the options complete, unless it presents them as material.
    brief = max(map(len, options)) <= 40
    return lettered and bool(stem) and (brief or len(options) > 2) and not _PRESENTING.search(stem[-200:])
