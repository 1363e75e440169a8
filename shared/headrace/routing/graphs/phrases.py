"""Simplifies a prompt before it is cut into tokens: removes markup, and replaces set phrases by known words."""

import re

from headrace.routing.graphs.problem import NotUnderstood, excerpt

_CHARACTERS = str.maketrans(
    dict.fromkeys("→⟶⇒➔➜", "->")
    | dict.fromkeys("↔⟷⇔⇄", "<->")
    | dict.fromkeys("\u2013\u2212\u2011", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("“”", '"')
    | {"←": "<-", "—": "--", "\xa0": " ", "…": "..."}
)
_MARKUP = re.compile(r"```[a-z]*+|\*\*|[`\r$]|^ *+(?:[-*•+]|#++|\d{1,5}[.)]) ++", re.MULTILINE)
_THOUSANDS = re.compile(r"(?<=[ :(]\d),(?=\d{3} ?(?:km|mi|kilo|met|dollar|euro))|(?<=\$\d),(?=\d{3}\b)")
_MERMAID_LABEL = re.compile(r"--([>-]) ?\|(\d[\d.]{0,20}+)\|")
# "P: 2" gives the number of paths only beside "the P shortest"; elsewhere P may be a node.
_SYMBOLIC_COUNT = re.compile(r"\b([KPkp])[- ]shortest")

_NODE = r"(?:nodes?|vertex|vertices|city|cities)"
_FROM = r"(?:source|src|from|start|origin|u|i|node ?1|node)(?:[ _]node)?"
_TO = r"(?:target|destination|dest|dst|to|end|v|j|node ?2|node)(?:[ _]node)?"
_WEIGHT = r"(?:weight|cost|distance|length|time|w)"
_LINK = r" ?(?:,|<?--?>?|to)? ?"
_RETURN = r"(?:return|output|say|answer|print|report|reply|respond|give|list|state|write|pick|choose)"
#: A legend that makes each tuple lead from its first node to its second.
ORDERED_LEGEND = re.compile(
    rf"\b(?:source|src|from|start|origin)(?:[ _]node)?{_LINK}(?:target|destination|dest|dst|to|end)(?:[ _]node)?"
    rf"(?:[, ]{{1,2}}{_WEIGHT}\b(?![ :=]*+\d)|\))",
    re.IGNORECASE,
)

# Each phrase, and the known words that stand for it.
_PHRASES = {
    r"(?:for example|e\.g\.|example)[,:]? if the (?:shortest )?path is \[[\w, ]{1,60}\] with (?:a )?(?:total )?"
    r"weight (?:of )?\d++": "",
    r"submit_paths(?:\(paths(?: ?=[^()\n]{1,200}|, ?)weights(?: ?=[^()\n]{1,100})?\)|\(\))?"
    r"(?: tool| function)?(?: exactly once)?": "function",
    rf"{_FROM}{_LINK}{_TO}[,: ]{{1,3}}\(?{_WEIGHT}\b(?![ :=]*+\d)": "edge weight",
    r"(?:source|from) ?(?:,|->) ?(?:target|destination|to)(?=\))|u, ?v(?=\))": "edge",
    rf"(?:an? )?(?:directed )?edge from u to v (?:with|of) {_WEIGHT} w": "edge weight",
    rf"(?:neighbou?r|node), {_WEIGHT}(?=[)\]])": "edge weight",
    r"(?:one|1)[- ](?:way|directional)|(?:in )?(?:only )?one direction(?: only)?": "oneway",
    r"(?:two|2)[- ]way|(?:in )?(?:both|either) (?:ways?|directions?)|bi-directional": "twoway",
    r"(?:not |non-?|un-)directed|directed\"? ?[:=] ?(?:false|no)": "undirected",
    r"directed\"? ?[:=] ?(?:true|yes)": "directed",
    r"can (?:only )?be (?:travell?ed|traversed|driven|used)(?= (?:in )?(?:both|either|one))": "",
    rf"(?:all|each|every)(?: the)?(?: edges?)? (?:(?:has|have|with) )?(?:an? )?{_WEIGHT}s? (?:of |is |are )?"
    r"(?:1|one)(?![.,]?\d)": "unweighted",
    r"(?:fewest|(?:least|minimum|smallest|fewest) number of) (?:edges|hops|steps|links)": "shortest unweighted",
    r"(?:least|minimum|lowest|min)-(?=cost|weight|distance|time)": "shortest ",
    r"least (?:expensive|costly)|most efficient": "shortest ",
    r"(?:from )?(?:lowest|smallest|least) to (?:highest|largest|greatest)|(?<=least )amount of": "",
    r"minimi[sz](?:es|ing|e)": "shortest",
    r"shortest-(?=path)": "shortest ",
    r"how far(?: is it)?|what(?: is|'s) the distance": "shortest distance",
    r"(?:from )?(?:shortest|cheapest|best) (?:to (?:longest|worst|most expensive)|first)": "",
    r"non-?negative|no negative (?:edge )?(?:weights|edges|cycles)|0-(?:indexed|based)|comma-separated": "",
    rf"(?:without|no|do not|don't) (?:repeat(?:ed|ing)?|revisit(?:ing)?) (?:any |a )?{_NODE}": "",
    r"(?:without|no) (?:cycles|loops)|(?:loop|cycle)-free": "",
    r"(?:(?:may|must|can|should|do|does) ?not|without) (?:visit|repeat|us)(?:e|ing)? (?:the same|any|a) "
    r"(?:node|vertex|city) (?:twice|more than once)|no (?:node|vertex) (?:is|may be) (?:repeated|visited twice)": "",
    r"if (?:there(?: is|'s) (?:none|no (?:such )?(?:path|route))|(?:none|no (?:such )?(?:path|route)) exists"
    r"|(?:it is |the (?:target|destination) is )?(?:unreachable|not reachable))"
    rf",? {_RETURN} (?:so|[\"']?no path(?: exists| found)?[\"']?|(?:an )?empty lists?)": "",
    rf"if (?:there are )?(?:fewer|less) than \w++(?: paths)?(?: exist)?,? {_RETURN} "
    r"(?:all|as many|those)(?: of them| that exist| as (?:exist|there are))?": "",
    rf"only {_RETURN}(?= the (?:path|answer|result|json|final))": "",
    r"(?<=\w: )(?:none|no (?:outgoing )?(?:edges|neighbou?rs))(?=\.?\n)": "",
    r"(?:top[_-][kpn]|num_paths)\"? ?[:=] ?(?=\d)": "top ",
    r"digraph \w++(?= ?\{)": "digraph",
    r"(?:graph|flowchart) (?-i:LR|RL|TD|TB|BT)(?=;?\n)|let g(?: ?= ?\(v, ?e\))?(?= be )": "graph",
    r"(?:vertex|node) set": "nodes",
    r"if (?:one|any|it) exists|if any|if possible|(?:one|1) (?:edge |path )?per line|any one|in one sentence": "",
    r"(?:break(?:ing)? ties|ties (?:are|(?:can|may|should) be) broken) (?:lexicographically|alphabetically|arbitrarily"
    r"|in any (?:order|way))": "",
    r"(?:(?:do not|don't) (?:include|add|output|write)(?: any)?|no|without(?: any)?) (?:other|extra|additional) "
    r"(?:text|output|commentary|words)|keep (?:it|(?:your|the) answer) (?:short|brief|concise)|be concise": "",
    r"(?:nodes|vertices) (?:can|may|must|should) ?not (?:be (?:repeated|revisited)|repeat)": "",
    r"edges can only be (?:travell?ed|traversed|followed|used) in the(?:ir)? (?:given|stated) direction": "directed",
    r"(?<=[^\W\d] )in(?= \d[\d.]*+ (?:minutes?|hours?|days?|seconds)\b)": "taking",
    r"(?:no|without(?: any)?) explanations?|nothing else|step[- ]by[- ]step|(?:show|explain) your \w{4,9}": "",
    rf"{_RETURN} only|(?<=json )only|only(?= json| the (?:path|answer))|in advance|bellman-ford": "",
    rf"{_RETURN} (?=.{{0,24}}json)": "return ",
    r"(?:top[- ])?(?-i:[kp] ?=|k\"?:(?= ?\d++ ?(?:[}\n]|$))|[KP] ?=) ?(?=\d)": "top ",
    r"top-(?=[^\Wkp])|first(?= \w++ shortest)": "top ",
    r"(?:top[- ])?[kp][- ](?=shortest)": "",
    r"(?<=the shortest )one(?=[.?])": "path",
    r"up to(?= \w++ (?:shortest|cheapest|fastest|best))": "top",
    r"g ?= ?\(v, ?e\)|graph g\b(?! ?(?:[-<:=]|to ))": "graph",
    r"v ?= ?(?=\{\w++,)": "nodes:",
    r"e ?= ?(?=\{\()|(?:edge|road|link) \d++:(?= ?(?:from |\(|\w++ ?(?:<?-|to )))": "edge ",
    r"w(?=\(\w++, ?\w++\) ?=)": "",
    r"(?<=\()[iu], ?[jv]\) means that (?:node )?[iu] and (?:node )?[jv] are connected": ")",
    r"(?<=[\d)] )or(?= (?:to )?\w++ (?:\(|with |for ))": "and",
    r"(?:we|you|there|they|that)'(?:ve|re|s|ll|d)|if so|now(?=,? (?:find|give|what|compute|tell))|a lot": "",
    r"n ?= ?(?=\d++ nodes)": "",
    r"(?<=\d-)node": "nodes",
    r"i(?:'m|'d|'ve| (?:have|am|need|want|would|was))|(?:can|do|should|could|would) i": "we",
    r"q(?=: ?(?:what|find|give|which|how|compute))|(?:a|generation):(?=\s*+\Z)": "",
}
_PHRASE = re.compile(
    r"\b(?=\w)(?:" + "|".join(f"({phrase})" for phrase in _PHRASES) + r")(?:\b|(?<=\W))", re.IGNORECASE
)
_MEANINGS = ("", *_PHRASES.values())

# Conditions and column orders that can be spelt with harmless words alone.
_TRAP = re.compile(
    r"\b(?:(?:us(?:e|es|ing)|includ(?:e|es|ing)|contain(?:s|ing)?|tak(?:e|es|ing)|with|have|has|to|along|on|at|"
    r"connect(?:s|ing)?|reach) (?:all|every|each)(?: of)?(?: the)? (?:nodes?|vert|cit|town|station|stop)"
    r"|(?:paths?|routes?|it|to \w++) (?:that |which |must |should ){0,2}"
    r"(?:us(?:e|es|ing)|includ(?:e|es|ing)|contain(?:s|ing)?|tak(?:e|es|ing)|with|have|has|along) "
    r"(?:all|every|each|any|some|distinct|increasing|ascending|an?)(?: the)? (?:edge|road|link|bridge|highway|stop)"
    r"|(?:shortest|cheapest|fastest|quickest|best|only) direct\b|direct(?:ly)?(?= ?\?)|(?:take|using|with) a direct\b"
    r"|(?:return(?:s|ing)?|then go) to (?:the |its |my )?(?:start|source|origin|beginning)|(?:and|then) (?-i:home)\b"
    r"|and return(?=[.?]|\Z)"
    r"|(?:an)?other (?:shortest|cheapest|paths?|routes?|ways?)\b"
    r"|(?:return|both) (?:trip|journey|flight)s?|which (?:nodes?|edges?|roads?|cit(?:y|ies))\b"
    r"|(?:each|every) (?:node|vertex|stop|city|station) (?:takes|costs|weighs|has an? (?:cost|weight|delay))"
    r"|(?:increasing|ascending|distinct)[- ](?:edge|node|vert)|(?:edge )?weights (?:must|should)"
    r"|(?:number of|all(?: the)?(?: possible)?|every) (?:\w++ )?(?:shortest|paths?\b|routes?\b)"
    r"|(?:least|lowest|smallest|minimum|shortest) (?:number|edge\b(?! w)|nodes|roads|flights|connections)"
    r"|(?:in|using|with|a) python (?:function|solution)|(?:in|using) python|(?:give|show|provide|need|want)"
    r"(?: me)? (?:an?|the) (?:function|algorithm)|(?:as|in) (?:an? )?(?:table|csv|chart)\b(?! ?(?:below|format)?:)"
    r"|(?:weight|cost|distance), ?(?:source|from|node|neighbo)|(?:target|destination|to), ?(?:source|from)\b)",
    re.IGNORECASE,
)


def plain(text: str) -> str:
    """Remove Markdown and list markers, and replace typographic characters."""
    if not text.isascii():
        text = text.translate(_CHARACTERS)
    text = _MERMAID_LABEL.sub(r"-\2-\1", text)
    return _MARKUP.sub("", _THOUSANDS.sub("", text)).replace("(s)", "")


def simplify(text: str) -> str:
    """Replace each set phrase by what it means. Raises NotUnderstood for a condition that cannot be honoured."""
    if symbol := _SYMBOLIC_COUNT.search(text):
        text = re.sub(rf"(?<![\w\"])\"?{symbol[1]}\"?: ?(?=\d++ ?(?:[}}\n]|\.\s|$))", "k = ", text)
    text = _PHRASE.sub(lambda found: _MEANINGS[found.lastindex or 0], text)
    if trap := _TRAP.search(text):
        raise NotUnderstood(f"cannot honour {excerpt(text[trap.start() :].partition(chr(10))[0])}")
    return text
