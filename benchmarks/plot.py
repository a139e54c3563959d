"""Draws docs/speed.png from the last `run.py all-peers`."""

import json

from harness import HERE, WORK
from matplotlib.figure import Figure

if __name__ == "__main__":
    points = json.loads((WORK / "points.json").read_text())
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        place = point["rate"], 100 * point["agreement"]
        colour, offset = ("#c2410c", (7, 4)) if "vitcli" in name else ("#475569", (-12, -16))
        axes.scatter(*place, color=colour, zorder=3)
        axes.annotate(name, place, offset, textcoords="offset points", color=colour)
    fastest = max(point["rate"] for point in points.values())
    axes.set(
        xlabel="pictures per second, whole process",
        ylabel="same top class as float32 (%)",
        title="ViT-B/16 on photos that no method was tuned on",
        xlim=(0, 1.3 * fastest),
    )
    axes.margins(y=0.15)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=110)
