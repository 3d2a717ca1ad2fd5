"""Draws the Llama's times from `benches/offload.py --json` as an SVG bar chart. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib
from chart import OURS, PEER, PLAIN, STYLE, WIDTH_INCHES
from matplotlib.figure import Figure

BARS = [
    ("Accelerate", "accelerate", PEER),
    ("diffusers, in its best mode", "diffusers", PEER),
    ("tensorferry", "tensorferry", OURS[0]),
    ("all on the card", "resident", PLAIN),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="OFFLOAD_JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.svg")
    arguments = parser.parse_args()
    report = json.loads(arguments.results.read_text())
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH_INCHES, 2.1))
        figure.subplots_adjust(left=0.2, right=0.99, top=0.72, bottom=0.03, wspace=0.05)
        title = f"A 7.5 GB Llama under 2 GiB of an {report['device']}: milliseconds for one pass"
        figure.suptitle(title, fontsize=11, fontweight="bold")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, tokens in zip(panels, (1, 8192), strict=True):
            for label, contender, color in BARS:
                time = min(
                    row["ms"][str(tokens)]
                    for name, row in report["llama"].items()
                    if name.partition(" by ")[0] == contender
                )
                axes.bar_label(axes.barh(label, time, color=color), fmt="%.0f", padding=4)
            axes.set_title(f"{tokens:,} token{'s' * (tokens > 1)}", loc="left", fontsize=10)
            axes.set_xticks([])
            axes.margins(x=0.12)
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
        figure.savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
