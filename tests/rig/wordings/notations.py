"""Random graphs, and the many ways in which people write one down."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from random import Random

Edge = tuple[str, str, Decimal]

_TOWNS = "Lyon Porto Graz Malmö Leeds Turin Ghent Basel Kraków Bergen Reading Nice Split Cork"
_PLACES = (
    "New York,San Jose,Salt Lake City,Santa Fe,St. Louis,El Paso,Winston-Salem,Baton Rouge,Denver,Long Beach,Austin"
)
_STOPS = "Old Mill,Town Hall,North Gate,Central Station,Harbour,Market Square,Airport,West End,Museum,King's Cross"
_PEOPLE = "Amara Ben Chloe Dev Elif Femi Grace Hugo Ines Jun Mark Will May Omar"
_HOSTS = "gateway web-1 web-2 cache db_main db_replica auth queue proxy backup"


@dataclass(frozen=True)
class Setting:
    """What a graph is about: its names, and its words for a node, an edge and a weight."""

    names: Callable[[Random, int], list[str]]
    node: str = "node"
    nodes: str = "nodes"
    edge: str = "edge"
    weight: str = "weight"
    unit: str = ""
    best: tuple[str, ...] = ("shortest", "shortest", "shortest", "minimum-weight", "cheapest", "lowest-cost")
    titled: float = 0.0  # how often a name follows the word for a node, as in "vertex 3"


def _among(names: list[str]) -> Callable[[Random, int], list[str]]:
    return lambda random, count: random.sample(names, count)


def _counted(form: str, first: int) -> Callable[[Random, int], list[str]]:
    return lambda _, count: [form.format(number) for number in range(first, first + count)]


SETTINGS = (
    Setting(_counted("{}", 0), titled=0.9),
    Setting(_counted("{}", 0), titled=0.9),
    Setting(_counted("{}", 1), "vertex", "vertices", weight="cost", titled=0.8),
    Setting(lambda _, count: list("ABCDEFGHI"[:count]), titled=0.3),
    Setting(lambda _, count: list("sabcdefgt"[: count - 1] + "t"), "vertex", "vertices", weight="length", titled=0.3),
    Setting(_counted("v{}", 1), "vertex", "vertices"),
    Setting(_among([f"{code:05}" for code in range(7, 12_000, 613)]), titled=0.5),
    Setting(_among(_TOWNS.split()), "town", "towns", "road", "distance", " km", ("shortest",)),
    Setting(_among(_PLACES.split(",")), "city", "cities", "flight", "cost", "", ("cheapest", "least expensive")),
    Setting(_among(_STOPS.split(",")), "stop", "stops", "line", "time", " minutes", ("fastest", "quickest")),
    Setting(_counted("R{}", 1), "router", "routers", "link", "latency", " ms", ("lowest-latency", "shortest"), 0.3),
    Setting(_among(_HOSTS.split()), "server", "servers", "link", "cost", "", ("cheapest", "least-cost")),
)
PEOPLE = Setting(_among(_PEOPLE.split()), "person", "people", "connection")


@dataclass(frozen=True)
class Graph:
    setting: Setting
    names: list[str]
    edges: list[Edge]
    directed: bool
    weighted: bool
    titled: bool

    def arcs(self) -> list[Edge]:
        """Every edge, once for each direction in which it can be taken."""
        return self.edges if self.directed else self.edges + [(v, u, weight) for u, v, weight in self.edges]

    def call(self, name: str) -> str:
        return f"{self.setting.node} {name}" if self.titled else name

    def neighbours(self) -> dict[str, list[tuple[str, Decimal]]]:
        return {name: [(v, weight) for u, v, weight in self.arcs() if u == name] for name in self.names}


def random_graph(random: Random, setting: Setting, directed: bool, weighted: bool, negative: bool = False) -> Graph:
    """A graph of 4 to 9 nodes, each on some edge. One in six is in two parts."""
    names = setting.names(random, random.randint(4, 9))
    shuffled = random.sample(names, len(names))
    cut = random.randint(2, len(names) - 2) if random.random() < 1 / 6 else 0
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for part in (shuffled[:cut], shuffled[cut:]):
        tree = [(random.choice(part[:at]), part[at]) for at in range(1, len(part))]
        extra = [random.sample(part, 2) for _ in range(random.randint(len(part) // 2, len(part)))]
        for u, v in tree + extra:
            pairs.setdefault(frozenset((u, v)), (u, v))
    ordered = sorted(pairs.values(), key=lambda pair: (names.index(pair[0]), names.index(pair[1])))
    if random.random() < 0.3:
        random.shuffle(ordered)
    top, scale = random.choice([(4, 1), (9, 1), (9, 1), (20, 1), (400, 1), (99, 10)]) if weighted else (1, 1)
    edges = [(u, v, Decimal(random.randint(1, top)) / scale) for u, v in ordered]
    if negative:
        edges = [(u, v, -weight if random.random() < 0.3 else weight) for u, v, weight in edges]
    return Graph(setting, names, edges, directed, weighted, random.random() < setting.titled)


def listed(items: list[str], last: str = "and") -> str:
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else items[0]


def _introduction(random: Random, graph: Graph, needs_direction: bool) -> str:
    """Sentences that say what kind of graph follows, and perhaps which nodes it has."""
    setting, names = graph.setting, graph.names
    kind = "directed" if graph.directed else "undirected"
    a_kind = ("a " if graph.directed else "an ") + kind + (" weighted" * graph.weighted * random.randint(0, 1))
    edges = f"{setting.edge}s"
    stated = [
        f"You are given {a_kind} graph.",
        f"Consider {a_kind} graph G with {len(names)} {setting.nodes} and {len(graph.edges)} {edges}.",
        f"Here is {a_kind} graph.",
        f"Let G = (V, E) be {a_kind} graph.",
        f"The graph below is {kind}.",
        f"I have {a_kind} network of {len(names)} {setting.nodes}.",
        f"All {edges} are {'one-way' if graph.directed else 'two-way'}.",
        f"Each {setting.edge} can be used in {'one direction only' if graph.directed else 'both directions'}.",
    ]
    silent = ["", "", "Look at this graph.", f"We have a small network of {setting.nodes}.", "Given the graph below:"]
    nodes = [
        f"The {setting.nodes} are {listed(names)}.",
        f"{setting.nodes.capitalize()}: {', '.join(names)}",
        f"It has the {setting.nodes} {{{', '.join(names)}}}.",
    ]
    if names[0] in ("0", "1"):
        nodes += [f"The {setting.nodes} are numbered from {names[0]} to {names[-1]}."] * 2
    first = random.choice(stated if needs_direction or random.random() < 0.5 else silent)
    return f"{first} {random.choice(nodes) if first.endswith('.') and random.random() < 0.35 else ''}".strip()


def _block(random: Random, graph: Graph, items: list[str], inline: tuple[str, ...] = (", ", "; ")) -> str:
    """Lay out edges under a heading: on one line, or one to a line with or without bullets."""
    edges = f"{graph.setting.edge}s"
    heading = random.choice(
        [f"{edges.capitalize()}:", f"The {edges} are:", f"Its {edges} are as follows:", f"These are the {edges}:"]
    )
    if inline and random.random() < 0.4:
        return f"{heading} {random.choice(inline).join(items)}."
    bullet = random.choice(["", "", "", "- ", "* ", "  ", "{}. "])
    return "\n".join([heading, *(bullet.format(number) + item for number, item in enumerate(items, 1))])


def _arrows(random: Random, graph: Graph) -> tuple[str, bool]:
    arrow = random.choice([" -> ", " -> ", "->", " → ", " --> "] if graph.directed else [" -- ", " <-> ", " - ", "-"])
    if arrow == "-" and any("-" in name for name in graph.names):
        arrow = " - "
    word, unit = graph.setting.weight, graph.setting.unit
    tails = [": {}" + unit, f" ({{}}{unit})", f", {word}: {{}}", f" ({word} {{}})", " = {}", f" [{word}={{}}]"]
    tail = random.choice([*tails, f" with {word} {{}}{unit}"]) if graph.weighted else ""
    items = [f"{u}{arrow}{v}{tail.format(weight)}" for u, v, weight in graph.edges]
    return _block(random, graph, items, ("; ",) if "," in tail else (", ", "; ")), False


def _tuples(random: Random, graph: Graph) -> tuple[str, bool]:
    comma, (left, right) = random.choice([", ", ","]), random.choice(["()", "()", "[]"])
    quote = repr if not graph.names[0].isdigit() and random.random() < 0.3 else str
    size = 3 if graph.weighted else 2
    items = [left + comma.join([quote(u), quote(v), str(weight)][:size]) + right for u, v, weight in graph.edges]
    u, v, w = random.choice(["uvw", "ijk", "xyz"])
    shape = left + comma.join([u, v, w][:size]) + right
    ends = f"from {u} to {v}" if graph.directed else f"between {u} and {v}"
    weight = f" with {graph.setting.weight} {w}" * graph.weighted
    fields = ", ".join([*(("from", "to") if graph.directed else ("one end", "other end")), graph.setting.weight][:size])
    legend = random.choice(
        [
            "",
            f"{shape} means that there is an edge {ends}{weight}.\n",
            f"We write {shape} for an edge {ends}{weight}.\n",
            f"Each entry has the form {left}{fields}{right}.\n",
        ]
    )
    if random.random() < 0.25:
        return f"{legend}{random.choice(['edges', 'E'])} = [{', '.join(items)}]", True
    return legend + _block(random, graph, items, (", ", " ")), True


def _prose(random: Random, graph: Graph) -> tuple[str, bool]:
    edge, word, unit = graph.setting.edge, graph.setting.weight, graph.setting.unit
    an_edge = f"{'an' if edge == 'edge' else 'a'} {edge}"
    forms = {
        (True, True): [
            f"There is {an_edge} from {{u}} to {{v}} with {word} {{w}}.",
            f"The {edge} from {{u}} to {{v}} has a {word} of {{w}}.",
            f"Going from {{u}} to {{v}} {'takes' if unit else 'costs'} {{w}}.",
            f"A one-way {edge} runs from {{u}} to {{v}} ({{w}}).",
            f"From {{u}} you can get to {{v}} at a {word} of {{w}}.",
        ],
        (False, True): [
            f"There is {an_edge} between {{u}} and {{v}} with {word} {{w}}.",
            f"{{U}} and {{v}} are joined by {an_edge} of {word} {{w}}.",
            f"The {word} between {{u}} and {{v}} is {{w}}.",
            f"{an_edge.capitalize()} with a {word} of {{w}} connects {{u}} and {{v}}.",
            "{U} and {v} are {w} apart.",
        ],
        (True, False): [
            f"There is {an_edge} from {{u}} to {{v}}.",
            "{U} points to {v}.",
            "{U} leads to {v}.",
            f"{{U}} has a one-way {edge} to {{v}}.",
        ],
        (False, False): [
            f"There is {an_edge} between {{u}} and {{v}}.",
            "{U} and {v} are directly connected.",
            "{U} is adjacent to {v}.",
            f"{{U}} and {{v}} share {an_edge}.",
        ],
    }[graph.directed, graph.weighted]
    chosen = random.sample(forms, random.choice([1, 1, 1, 2]))
    sentences = [
        random.choice(chosen).format(u=graph.call(u), U=opening(graph, u), v=graph.call(v), w=f"{weight}{unit}")
        for u, v, weight in graph.edges
    ]
    return random.choice([" ", "\n"]).join(sentences), False


def opening(graph: Graph, name: str) -> str:
    """A node as it is called at the start of a sentence."""
    return f"{graph.setting.node.capitalize()} {name}" if graph.titled else name


def _relations(random: Random, graph: Graph) -> tuple[str, bool]:
    mutual = [
        "{} and {} are friends.",
        "{} and {} know each other.",
        "{} and {} work together.",
        "{} is a friend of {}.",
    ]
    form = random.choice(["{} follows {}.", "{} can send messages to {}."] if graph.directed else mutual)
    return random.choice([" ", "\n"]).join(form.format(u, v) for u, v, _ in graph.edges), graph.directed


def _neighbour_lists(random: Random, graph: Graph) -> tuple[str, bool]:
    word = graph.setting.weight
    entry = random.choice(["{} ({})", f"{{}} ({word}: {{}})", f"{{}} ({word} {{}})"]) if graph.weighted else "{}"
    verb = random.choice(["is connected to", "links to", "has edges to", "has the neighbours"])
    style, tell_empty = random.choice(["sentence", "sentence", ":", " ->"]), random.random() < 0.5
    lines = [] if style == "sentence" else ["Adjacency list:"]
    for name, near in graph.neighbours().items():
        entries = [entry.format(*pair) for pair in near]
        if style == "sentence" and (near or tell_empty):
            title = f"{graph.setting.nodes if len(near) > 1 else graph.setting.node} " * graph.titled
            rest = f"{verb} {title}{listed(entries)}" if near else "has no outgoing edges"
            lines.append(f"{opening(graph, name)} {rest}.")
        elif near or tell_empty:
            lines.append(f"{name}{style} {', '.join(entries) or '(none)'}")
    return "\n".join(lines), graph.directed


def _table(random: Random, graph: Graph) -> tuple[str, bool]:
    node, size = graph.setting.node.capitalize(), 3 if graph.weighted else 2
    ends = random.choice([("From", "To"), ("source", "target"), ("Origin", "Destination")])
    unit = f" ({graph.setting.unit.strip()})" if graph.setting.unit else ""
    heading = (*(ends if graph.directed or random.random() < 0.5 else (f"{node} 1", f"{node} 2")), graph.setting.weight)
    rows = [[*heading[:2], heading[2] + unit][:size], *(list(map(str, edge))[:size] for edge in graph.edges)]
    if (separator := random.choice(["|", "|", ",", "\t"])) != "|":
        return "\n".join(map(separator.join, rows)), True
    rows.insert(1, ["---"] * size)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows), True


def _json(random: Random, graph: Graph) -> tuple[str, bool]:
    def plain(value: str | Decimal) -> object:
        return json.loads(str(value)) if isinstance(value, Decimal) or graph.names[0] in ("0", "1") else value

    keys = [*random.choice([("source", "target"), ("from", "to"), ("u", "v")]), graph.setting.weight]
    records = [dict(zip(keys[: 2 + graph.weighted], map(plain, edge), strict=False)) for edge in graph.edges]
    lists = {
        name: {v: plain(weight) for v, weight in near} if graph.weighted else [plain(v) for v, _ in near]
        for name, near in graph.neighbours().items()
    }
    value = random.choice([records, lists, {"nodes": list(map(plain, graph.names)), "edges": records}])
    text = json.dumps(value, ensure_ascii=False, indent=random.choice([None, None, 2]))
    return random.choice([text, f"```json\n{text}\n```", f"graph = {text}"]), True


def _matrix(random: Random, graph: Graph) -> tuple[str, bool]:
    absent = random.choice(["0", "0", "inf", "∞", "-"]) if graph.weighted else "0"
    weights = {(u, v): str(weight) for u, v, weight in graph.arcs()}
    rows = [[weights.get((u, v), "0" if u == v else absent) for v in graph.names] for u in graph.names]
    legend = random.choice(
        [
            f"Adjacency matrix ({absent} means no edge):",
            f"Here is its adjacency matrix. Rows are sources and columns are targets; {absent} marks a missing edge.",
            f"In the adjacency matrix, the entry in row i and column j is for the edge from i to j, or {absent} if "
            "there is none.",
        ]
    )
    if graph.names[0] == "0" and absent != "-" and random.random() < 0.7:
        nested = "[" + ",\n ".join(f"[{', '.join(row)}]" for row in rows) + "]"
        body = random.choice([nested, "\n".join(map(" ".join, rows))])
        return f"The nodes are numbered from 0 to {graph.names[-1]}. {legend}\n{body}", False
    table = [["", *graph.names], *([name, *row] for name, row in zip(graph.names, rows, strict=True))]
    if any(" " in name for name in graph.names) or random.random() < 0.4:
        table.insert(1, ["---"] * len(table[0]))
        return "\n".join([legend, *(f"| {' | '.join(row)} |" for row in table)]), False
    width = max(len(cell) for row in table for cell in row) + 2
    return "\n".join([legend, *("".join(cell.rjust(width) for cell in row) for row in table)]), False


def _dot(random: Random, graph: Graph) -> tuple[str, bool]:
    quote = "{}" if all(name.isalnum() and name.isascii() for name in graph.names) else '"{}"'
    tail = f" [{random.choice(['weight', 'label'])}={{}}]" * graph.weighted
    kind, arrow = ("digraph", "->") if graph.directed else ("graph", "--")
    lines = [f"  {quote.format(u)} {arrow} {quote.format(v)}{tail.format(weight)};" for u, v, weight in graph.edges]
    return "\n".join([f"{kind} G {{", *lines, "}"]), False


# Each gives its text, and whether that leaves the direction of the edges open.
_NOTATIONS = {_arrows: 5, _tuples: 4, _prose: 5, _neighbour_lists: 3, _table: 2, _json: 2, _matrix: 2, _dot: 1}


def written(random: Random, graph: Graph) -> tuple[str, str]:
    """Write `graph` so that a person could read it in only one way. Return the notation's name and the text."""
    [notation] = [_relations] if graph.setting is PEOPLE else random.choices([*_NOTATIONS], [*_NOTATIONS.values()])
    text, needs_direction = notation(random, graph)
    return notation.__name__.strip("_"), f"{_introduction(random, graph, needs_direction)}\n{text}".lstrip("\n")
