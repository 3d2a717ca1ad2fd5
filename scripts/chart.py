"""Draws the rates from `tensorferry bench --json`, and from benches/peers.py, as an SVG bar chart.

Needs matplotlib.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

OURS = ["#0b5cad", "#62aee8", "#1b8a78"]
PLAIN, EXPERT, PEER, INK = "#b4b9bf", "#6b7280", "#e08a1e", "#1f2328"
# An SVG point is 4/3 of a pixel, so this is 900 pixels.
WIDTH_INCHES = 9.375
BAR_INCHES = 0.16
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tensorferry",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,
}

Json = dict[str, Any]


@dataclass
class Bar:
    series: str
    color: str
    value: float
    note: str = ""


@dataclass
class Group:
    name: str
    bars: list[Bar]
    limit: float | None


def rates(report: Json) -> list[Json]:
    """Those that cross the link. The others would dwarf them."""
    rows = [row for row in report["rows"] if row["unit"] == "GB/s"]
    return [row for row in rows if row["name"] not in ("checksum", "transpose")]


def collect(benches: list[Json], peers: list[Json]) -> list[Group]:
    groups: dict[str, Group] = {}
    for index, bench in enumerate(benches):
        series = f"tensorferry {bench['device'].partition(':')[0]}"
        for row in rates(bench):
            group = groups.setdefault(row["name"], Group(row["name"], [], None))
            group.bars.append(Bar(series, OURS[index % len(OURS)], row["ours"]))
    for row in rates(benches[0]):
        groups[row["name"]].limit = row["limit"]
        if row["baseline"] is not None:
            groups[row["name"]].bars.append(Bar("plain call", PLAIN, row["baseline"]))
        if row.get("expert") is not None:
            groups[row["name"]].bars.append(Bar("expert's loop", EXPERT, row["expert"]))
    for group in groups.values():
        if rivals := [row for row in peers if row["name"] == group.name]:
            best = max(rivals, key=lambda row: row["value"])
            group.bars.append(Bar("best peer", PEER, best["value"], best["peer"]))
    return list(groups.values())


def draw(groups: list[Group], title: str) -> Figure:
    lines = sum(len(group.bars) + 1 for group in groups)
    # Fixed margins, since a computed layout would depend on the installed fonts.
    above, below = 0.7, 0.5
    height = lines * BAR_INCHES + above + below
    figure = Figure(figsize=(WIDTH_INCHES, height))
    axes = figure.add_axes((0.145, below / height, 0.84, lines * BAR_INCHES / height))
    legend, middles, top = {}, [], 1
    limits = []
    for group in groups:
        for line, bar in enumerate(group.bars, top):
            legend[bar.series] = axes.barh(line, bar.value, height=0.86, color=bar.color)
            number = f"{bar.value:.1f}" if bar.value >= 1 else f"{bar.value:.2g}"
            axes.annotate(
                f"{number} {bar.note}".strip(),
                (bar.value, line),
                xytext=(4, 0),
                textcoords="offset points",
                verticalalignment="center_baseline",
                fontsize=8,
            )
        if group.limit is not None:
            # In the gap above the bars, where it crosses no label.
            limits.append((group.limit, top - 0.85))
        middles.append(top + (len(group.bars) - 1) / 2)
        top += len(group.bars) + 1
    if limits:
        legend["limit"] = axes.scatter(*zip(*limits, strict=True), s=22, marker="v", color=INK)

    values = [bar.value for group in groups for bar in group.bars] + [x for x, _ in limits]
    axes.set(xlim=(0, 1.18 * max(values)), ylim=(lines + 0.2, -0.4), axisbelow=True)
    axes.set_xlabel("GB/s (more is better)")
    axes.set_yticks(middles, [group.name for group in groups])
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e6e8eb")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.text(0.145, 1 - 0.28 / height, title, fontsize=11, fontweight="bold")
    axes.legend(
        legend.values(),
        legend.keys(),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(legend),
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.2,
        frameon=False,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "bench", type=Path, nargs="+", metavar="BENCH_JSON", help="the first gives the baselines"
    )
    parser.add_argument("--peers", type=Path, metavar="PEERS_JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.svg")
    arguments = parser.parse_args()
    try:
        benches = [json.loads(path.read_text()) for path in arguments.bench]
        peers = rates(json.loads(arguments.peers.read_text())) if arguments.peers else []
        groups, title = collect(benches, peers), benches[0]["device_name"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read the results: {type(error).__name__}: {error}")
    if not groups:
        sys.exit("there is no row in GB/s to draw")
    with matplotlib.rc_context(STYLE):
        draw(groups, title).savefig(arguments.output, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
