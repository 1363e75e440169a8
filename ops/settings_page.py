"""Writes docs/settings.md from the settings' declarations: python ops/settings_page.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from headrace.settings.common import (
    AggregatorSettings,
    AnswerSettings,
    BackgroundSettings,
    CommonSettings,
    ControllerSettings,
    FileSettings,
    ServeSettings,
    StoreSettings,
)
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import flag

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
HEAD = """\
# Settings

<!-- Written by `python ops/settings_page.py`. To change a row, change its field in shared/headrace/settings. -->

Every setting is a flag and a variable: `--batch-max-size` is `HEADRACE_BATCH_MAX_SIZE`. The flag wins, and an empty
variable counts as unset. A switch such as `--streaming` has a `--no-streaming` form, and its variable takes `true` or
`false`. Give keys and passwords as variables, since other users of a machine can read a process's flags.

`headrace serve` takes every setting below except the health port's two and `--transfer-port`, and passes them on.
"""
SECTIONS = {
    "Every service": CommonSettings,
    "Workers, aggregators and controllers": BackgroundSettings,
    "Gateways, aggregators and workers": StoreSettings,
    "Gateways and aggregators": FileSettings,
    "Workers and aggregators": AnswerSettings,
    "`headrace serve`": ServeSettings,
    "`headrace gateway`": GatewaySettings,
    "`headrace worker`": WorkerSettings,
    "`headrace aggregator`": AggregatorSettings,
    "`headrace controller`": ControllerSettings,
}


def render() -> str:
    lines = [HEAD]
    for title, kind in SECTIONS.items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [*(_row(name, kind.model_fields[name]) for name in kind.__annotations__), ""]
    return "\n".join(lines)


def _row(name: str, field: FieldInfo) -> str:
    meaning, _, default = (field.description or "").partition(" Default: ")
    if field.annotation is bool:
        default = "on" if field.default else "off"
    elif not default and field.default not in (None, ""):
        default = f"`{field.default}`"
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    if isinstance(field.validation_alias, AliasChoices):
        meaning += f" Also `{str(field.validation_alias.choices[-1]).upper()}`."
    return f"| `{flag(name)}` | {default.removesuffix('.') or 'none'} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(render())
