"""Requests that are legal, and that each take as much of one resource as they can."""


def optional_strings(count):
    """A schema whose compilation, and whose parser's rows, grow with the square and with the count."""
    return {"type": "object", "properties": {f"field_{number}": {"type": "string"} for number in range(count)}}


def labels(count=4096):
    return [f"label {number * 2654435761 % 2**32:x}" for number in range(count)]


def long_paths(edges, paths=100):
    """A graph prompt whose many shortest paths each have nearly all its edges."""
    chain = [f"{node} -> {node + 1}, weight: 1" for node in range(edges)]
    shortcuts = [f"{node} -> {node + 2}, weight: 3" for node in range(0, 16, 2)]
    return "\n".join(["Edges:", *chain, *shortcuts, f"What are the top {paths} shortest paths from 0 to {edges}?"])


def strictly(schema):
    """The field that asks for a schema to be enforced whole, or else refused."""
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}
