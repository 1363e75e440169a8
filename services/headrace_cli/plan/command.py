"""`headrace plan`: simulates a trace, and reports the workers, cost and power that meet the latency goals."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.messages import Role
from headrace.tables.errors import InputError, needs_extra
from headrace.terminal import show, table
from headrace_cli.arguments import encoding, number
from headrace_cli.failure import Failure
from headrace_cli.plan.inputs import DEFAULT_MODEL, FIGURES, read_device, read_trace
from headrace_planner.cluster import ROLES, Cluster, Layout
from headrace_planner.device import GPUS, SHAPES, Device
from headrace_planner.simulation import Arrival, Unplannable, busiest, rate_of
from headrace_planner.sizing import Goals, Latency, Trial, attempt, size

_LOADS = (0.5, 0.75, 1.0, 1.25, 1.5)  # of the planned rate
_PICTURES = (".svg", ".png", ".pdf")
_MAX_REQUESTS = 2_000_000
_POSITIVE = number("above 0", lambda value: 0 < value < math.inf)


def plan(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    options = _parse(parser, arguments)
    if options.plot:
        with needs_extra("plan", "--plot"):
            import headrace_planner.plot  # noqa: F401  # fail before the slow simulation, and not after it
    try:
        _plan(options)
    except Unplannable as error:
        raise InputError(str(error)) from error


def _plan(options: Namespace) -> None:
    layouts: list[Layout] = list(dict.fromkeys(options.layout or ROLES))
    named: dict[Role, str | None] = {"mixed": None, "prefill": options.prefill_device, "decode": options.decode_device}
    devices = {it: read_device(named[it] or options.device, options.model) for each in layouts for it in ROLES[each]}
    if len(models := {device.model for device in devices.values()}) > 1:
        raise InputError(f"the devices have different models, {' and '.join(sorted(models))}; give one --model")
    trace = read_trace(options.trace, options.encoding, options.sheet, _say)
    rate = options.rate or rate_of(trace)
    if rate * options.seconds > _MAX_REQUESTS:
        raise InputError(f"{rate:g} requests a second for {options.seconds:g} s is too many; lower --rate or --seconds")
    arrivals = busiest(trace, rate, options.seconds)
    goals = Goals(Latency(options.first_token, options.gap), options.percentile)

    trials = []
    for layout in layouts:
        _say(f"Sizing a {layout} cluster...")
        trials.append(size(layout, devices, arrivals, goals, options.max_workers))
    best = min((it for it in trials if it.met), key=lambda it: _cost(it.cluster), default=None)
    report = {
        "simulated": True,
        "model": (model := models.pop()),
        "rate": rate,
        "requests": len(arrivals),
        "played_rate": rate_of(arrivals),
        "goals": goals.latency._asdict() | {"percentile": goals.percentile},
        "clusters": [_record(trial) for trial in trials],
        "best": best and best.cluster.layout,
    }
    if options.json:
        print(json.dumps(report), flush=True)
    else:
        _print_report(report, devices, best)
    if options.plot:
        _draw(options, trace, rate, goals, [trial.cluster for trial in trials], model)
    if not best:
        raise Failure(f"no cluster of up to {options.max_workers} workers meets the goals; ease them, or add workers")


def _parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    def add_number(name: str, metavar: str, default: float | None, text: str) -> None:
        shown = f" Default: {default:g}." if default else ""
        parser.add_argument(name, type=_POSITIVE, default=default, metavar=metavar, help=text + shown)

    parser.usage = "%(prog)s TRACE [flags]"
    parser.add_argument("trace", type=Path, metavar="TRACE", help="A table of arrival times and token counts.")
    add_number("--first-token", "SECONDS", 2, "The goal for the time to the first token.")
    add_number("--gap", "SECONDS", 0.1, "The goal for the gap between tokens.")
    add_number("--percentile", "PERCENT", 99, "The share that must meet each goal.")
    add_number("--rate", "NUMBER", None, "Requests a second, on average. Default: the trace's own.")
    add_number("--seconds", "SECONDS", 60, "How much of the trace to play, from its busiest stretch.")
    kinds = f"{', '.join(GPUS)} or a file from `headrace measure`, then any of ,{'=N ,'.join(FIGURES)}=N."
    parser.add_argument("--device", default="h100", help=f"Each worker's: {kinds} Default: h100.")
    parser.add_argument("--prefill-device", metavar="DEVICE", help="For prefill workers. Default: --device.")
    parser.add_argument("--decode-device", metavar="DEVICE", help="For decode workers. Default: --device.")
    parser.add_argument("--model", help=f"For a GPU: {', '.join(SHAPES)} or a config.json. Default: {DEFAULT_MODEL}.")
    parser.add_argument("--layout", action="append", choices=list(ROLES), help="Only this one; may be repeated.")
    parser.add_argument("--max-workers", type=int, default=512, metavar="N", help="Give up beyond this. Default: 512.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Draw latency against load, as SVG, PNG or PDF.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--encoding", type=encoding, help="The trace's, where it cannot be told.")
    parser.add_argument("--sheet", help="The trace's, in a workbook.")
    options = parser.parse_args(arguments)
    if options.percentile > 100:
        parser.error(f"--percentile is {options.percentile:g}, and can be 100 at most")
    if options.max_workers < 2:
        parser.error(f"--max-workers is {options.max_workers}, and must be 2 or more")
    if options.plot and not (options.plot.suffix.lower() in _PICTURES and options.plot.parent.is_dir()):
        parser.error(f"--plot is {options.plot}, and must be a {' or '.join(_PICTURES)} file in a folder that exists")
    return options


def _cost(cluster: Cluster) -> tuple[float, int]:
    price = cluster.total("price")
    return math.inf if price is None else price, sum(cluster.workers.values())


def _record(trial: Trial) -> dict[str, Any]:
    cluster = trial.cluster
    totals = {"price": cluster.total("price"), "watts": cluster.total("watts")}
    return {"layout": cluster.layout, "workers": cluster.workers, **totals, **trial.latency._asdict(), "met": trial.met}


def _print_report(report: dict[str, Any], devices: dict[Role, Device], best: Trial | None) -> None:
    goals = report["goals"]
    lines = [
        f"Simulated: {report['model']} at {report['rate']:.3g} requests a second, played as the busiest "
        f"{report['requests']} at {report['played_rate']:.3g} a second.",
        f"Goals at p{goals['percentile']:g}: the first token in {goals['first_token']:g} s, "
        f"and gaps of {goals['gap']:g} s.",
    ]
    for role, it in devices.items():
        source = "measured" if it.measured else "derived from published figures"
        price = "no price" if it.price is None else f"a price of {it.price:g} an hour"
        lines.append(f"A {role} worker: {it.name}, with {price} and step costs {source}.")
    rows = [
        {
            "layout": it["layout"],
            "workers": _describe(it["workers"]),
            "cost/hour": "" if it["price"] is None else f"{it['price']:.2f}",
            "kw": "" if it["watts"] is None else f"{it['watts'] / 1000:.2f}",
            "first-token": f"{it['first_token']:.3f}",
            "gap": f"{it['gap']:.3f}",
            "goals": "met" if it["met"] else "missed",
        }
        for it in report["clusters"]
    ]
    verdict = ["", f"Cheapest: {best.cluster.layout}, with {_describe(best.cluster.workers)}."] if best else []
    show(*lines, "", *table(rows), *verdict)


def _draw(
    options: Namespace, trace: list[Arrival], rate: float, goals: Goals, clusters: list[Cluster], model: str
) -> None:
    from headrace_planner.plot import plot

    _say(f"Drawing {options.plot}...")
    planned = busiest(trace, rate, options.seconds)  # the same requests at every load, so that only the load differs
    played = {rate * load: [it._replace(at=it.at / load) for it in planned] for load in _LOADS}
    curves = {
        f"{cluster.layout}: {_describe(cluster.workers)}": {
            at: attempt(cluster, arrivals, goals).latency for at, arrivals in played.items()
        }
        for cluster in clusters
    }
    try:
        plot(options.plot, f"{options.trace.name} on {model}", curves, goals)
    except OSError as error:
        raise Failure(f"cannot write {options.plot}: {error.strerror}") from error


def _describe(workers: Any) -> str:
    return " + ".join(f"{count} {role}" for role, count in workers.items())


def _say(message: str) -> None:
    show(message, file=sys.stderr)
