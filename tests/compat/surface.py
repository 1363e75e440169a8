"""Lists the names that users' programs and stored records rely on.

    PYTHONPATH=tests python -m compat.surface

adds today's to surface.json, and never takes one away.
"""

import dataclasses
import inspect
import json
import pkgutil
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, is_typeddict

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from msgspec import Struct
from msgspec.structs import fields
from pydantic_settings import BaseSettings

import headrace
import headrace.settings
from headrace import messages
from headrace.messages import FORMAT
from headrace.observability.metrics.catalog import METRICS
from headrace_cli.failure import Exit
from headrace_cli.main import COMMANDS
from headrace_gateway.app import ROUTERS
from headrace_gateway.openapi import document

PINNED = Path(__file__).with_name("surface.json")
_STORED = (
    *(it.name for it in pkgutil.iter_modules(messages.__path__, "headrace.messages.")),
    "headrace.requests.request",
)
_PINNED_AS = {"VisionConfig": "Sight", "AudioConfig": "Hearing"}  # a record does not store the name of its class

Names = Iterator[tuple[str, str]]  # each behind what it belongs to


def pinned() -> dict[str, set[str]]:
    return {owner: set(names) for owner, names in json.loads(PINNED.read_text()).items()}


def today() -> dict[str, set[str]]:
    found = defaultdict(set)
    for source in (_routes, _commands, _settings, _client, _metrics, _records):
        for owner, name in source():
            found[owner].add(name)
    return found


def _routes() -> Names:
    app = FastAPI(docs_url=None, redoc_url=None)
    for router in ROUTERS:
        app.include_router(router)
    for route in iter_route_contexts(app.routes):
        if not route.path_format.startswith("/dashboard/"):  # the page's own parts
            yield from (("routes", f"{method} {route.path_format}") for method in route.methods - {"HEAD"})
    api = document(app)

    def inside(schema: Any, path: str = "", seen: tuple[str, ...] = ()) -> Iterator[str]:
        """Each field by its path, and each value of an enumeration."""
        if name := schema.get("$ref", "").rpartition("/")[2]:
            yield from () if name in seen else inside(api["components"]["schemas"][name], path, (*seen, name))
        yield from (f"{path}={value}".lstrip(".") for value in schema.get("enum", ()))
        for name, field in schema.get("properties", {}).items():
            yield f"{path}.{name}".lstrip(".")
            yield from inside(field, f"{path}.{name}", seen)
        for part in filter(None, [*schema.get("anyOf", ()), schema.get("items")]):
            yield from inside(part, path, seen)

    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            for it in operation.get("parameters", ()):
                yield from ((f"{route} takes", name) for name in (it["name"], *inside(it["schema"], it["name"])))
            replies = [(f"gives {status}", it) for status, it in operation["responses"].items() if status < "4"]
            for verb, body in [("takes", operation.get("requestBody", {})), *replies]:
                for content in body.get("content", {}).values():
                    yield from ((f"{route} {verb}", name) for name in inside(content.get("schema", {})))


class _Described(Exception):
    """A command has told its parser all that it takes."""


class _Parser(ArgumentParser):
    def parse_known_args(self, *_: Any) -> Any:
        return Namespace(url=None), []

    def parse_args(self, *_: Any) -> Any:
        raise _Described


def _commands() -> Names:
    yield from (("exit statuses", f"{it.name}={it.value}") for it in Exit)
    for name, command in COMMANDS.items():
        with suppress(_Described):
            pkgutil.resolve_name(f"headrace_cli.{command.target}")(parser := _Parser(), [])
        for action in parser._actions:
            for flag in action.option_strings or [str(action.metavar or action.dest).upper()]:
                yield from ((f"headrace {name}", it) for it in (flag, *(f"{flag}={it}" for it in action.choices or ())))


def _settings() -> Names:
    for module in pkgutil.iter_modules(headrace.settings.__path__, "headrace.settings."):
        for kind in _classes(module.name, BaseSettings):
            for name, field in kind.model_fields.items():
                values = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
                for variable in map(str.upper, getattr(field.validation_alias, "choices", [f"headrace_{name}"])):
                    yield from (("variables", it) for it in (variable, *(f"{variable}={it}" for it in values)))


def _client() -> Names:
    for name in headrace.__all__:
        yield "headrace.__all__", name
        owner, it = f"headrace.{name}", getattr(headrace, name)
        if is_typeddict(it):
            yield from ((owner, key) for key in it.__annotations__)
        elif get_origin(it) is Literal:
            yield from ((owner, value) for value in get_args(it))
        elif inspect.isfunction(it):
            yield from _parameters(owner, it)
        elif inspect.isclass(it) and not get_origin(it):
            yield from ((owner, f"is {base.__name__}") for base in it.__mro__[1:-1])
            yield from (
                (owner, field.name) for field in (dataclasses.fields(it) if dataclasses.is_dataclass(it) else ())
            )
            for member, value in inspect.getmembers(it, lambda it: inspect.isfunction(it) or isinstance(it, property)):
                is_made_by_users = name != "Context"
                if not member.startswith("_") or (
                    is_made_by_users and member in ("__init__", "__enter__", "__aenter__")
                ):
                    yield owner, member
                    yield from _parameters(f"{owner}.{member}", value) if inspect.isfunction(value) else ()


def _parameters(owner: str, function: Any) -> Names:
    """With the place of each that has one, and all that a call must give, so that a new one needs a default."""
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    needed = [
        it.name for it in parameters if it.default is it.empty and it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
    ]
    yield owner, f"{'async ' * inspect.iscoroutinefunction(function)}({', '.join(needed)})"
    for place, it in enumerate(parameters):
        if it.kind is it.VAR_KEYWORD:
            yield from ((owner, key) for options in get_args(it.annotation) for key in options.__annotations__)
        else:
            yield owner, it.name if it.kind is it.KEYWORD_ONLY else f"{place}: {it.name}"


def _metrics() -> Names:
    for metric in METRICS.values():
        yield from ((metric.exposed, name) for name in (f"is a {metric.kind}", *metric.labels))


def _records() -> Names:
    """A field's default is part of the format too, since a record may leave it out."""
    for module in _STORED:
        for kind in _classes(module, Struct):
            owner = f"format {FORMAT}: {_PINNED_AS.get(kind.__name__, kind.__name__)}"
            yield owner, f"({', '.join(sorted(it.encode_name for it in fields(kind) if it.required))})"
            for place, it in enumerate(fields(kind)):
                default = f"={it.default!r}" if isinstance(it.default, str | int | float | None) else ""
                yield owner, f"{f'{place}: ' * kind.__struct_config__.array_like}{it.encode_name}{default}"


def _classes(module: str, base: type) -> list[Any]:
    found = inspect.getmembers(import_module(module), inspect.isclass)
    return [it for name, it in found if it.__module__ == module and issubclass(it, base) and not name.startswith("_")]


def main() -> None:
    before, now = pinned(), today()
    merged = {owner: sorted(before.get(owner, set()) | now.get(owner, set())) for owner in sorted({*before, *now})}
    lines = (f"{json.dumps(owner)}: {json.dumps(names)}" for owner, names in merged.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Added {sum(map(len, merged.values())) - sum(map(len, before.values()))} names.")


if __name__ == "__main__":
    main()
