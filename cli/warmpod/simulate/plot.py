"""Draws latency against load."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from warmpod.simulate.results import Result
from warmpod_proto.runtime.errors import UsageError

_SUFFIXES = (".png", ".svg", ".pdf")
_PANELS = {
    "ttft_mean": "Mean time to first token",
    "ttft_p99": "p99 time to first token",
    "e2e_mean": "Mean end to end",
}
_LINES = {
    "fastest": ("#d55e00", "o"),
    "threshold": ("#0072b2", "s"),
    "weighted": ("#009e73", "^"),
    "additive": ("#cc79a7", "v"),
    "product": ("#56b4e9", "D"),
    "round-robin": ("#555555", "x"),
    "least-load": ("#e6b800", "+"),
    "longest-prefix": ("#8c564b", "*"),
}
_HIGHEST_OVER_BOUND = 30  # An overloaded policy leaves the picture, or it would flatten the others.


def check_can_plot(path: Path) -> None:
    """Fails before the runs, which are long."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot: the file must end in {', '.join(_SUFFIXES)}, unlike {path}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError('--plot needs the plot extra: run pip install ".[plot]" in a clone')


def draw(path: Path, title: str, load_label: str, curves: Mapping[str, Mapping[float, Result]], bound: Result) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(12, 4.4), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for position, (measure, name) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), position, yscale="log")
        for policy, curve in curves.items():
            color, marker = _LINES[policy]
            seconds = [getattr(result, measure) for result in curve.values()]
            width = 2.5 if policy == "fastest" else 1.3
            axes.plot(list(curve), seconds, color=color, marker=marker, linewidth=width, zorder=2 + width, label=policy)
        floor = getattr(bound, measure)
        axes.axhline(floor, color="black", linestyle=":", label=bound.policy)
        lowest = min(getattr(result, measure) for curve in curves.values() for result in curve.values())
        if floor > 0:
            axes.set_ylim(0.85 * min(floor, lowest), min(axes.get_ylim()[1], _HIGHEST_OVER_BOUND * lowest))
        axes.set(title=name, xlabel=load_label, ylabel="seconds")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(curves) + 1, frameon=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"--plot: cannot write {path}: {error.strerror}") from None
