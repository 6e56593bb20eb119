"""Draw the README's chart from its table of ratios. The picture keeps the table, for a test to compare."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]


def main():
    table = re.search(r"(?m)(^\|.*\n)+", (ROOT / "README.md").read_text("utf-8").partition("## Speed")[2])[0]
    (_, *jobs), _, *machines = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, len(machines), sharex=True, sharey=True)
    for axes, (machine, *cells), colour in zip(panels, machines, ("tab:blue", "tab:green"), strict=True):
        # pykeops is at 1.
        bars = axes.barh(jobs, [float(cell[:-1].replace(",", "")) - 1 for cell in cells], left=1, color=colour)
        axes.bar_label(bars, cells, padding=3)
        axes.set(title=machine, xscale="log", xlim=(1, 2500), xlabel="times as fast as pykeops")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(ROOT / "docs" / "pictures" / "speed.png", dpi=100, metadata={"Description": table, "Software": None})


if __name__ == "__main__":
    main()
