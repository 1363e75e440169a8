"""Latency against load, as a picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from headrace_planner.sizing import Goals, Latency


def plot(path: Path, title: str, curves: Mapping[str, Mapping[float, Latency]], goals: Goals) -> None:
    """Draw both latencies against the request rate, with a curve for each cluster, and save the picture."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Simulated: {title}", parse_math=False)
    for index, name in enumerate(("time to the first token", "gap between tokens")):
        axes = figure.add_subplot(1, 2, index + 1)
        for (label, points), marker in zip(curves.items(), "osD", strict=False):
            axes.plot(list(points), [it[index] for it in points.values()], marker=marker, fillstyle="none", label=label)
        axes.axhline(goals.latency[index], color="grey", linestyle="--", label="goal")
        axes.set(xlabel="requests a second", ylabel=f"p{goals.percentile:g} {name}, seconds", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path)
