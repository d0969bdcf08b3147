"""Tables and plots, and their places in docs/performance.md."""

import re
from statistics import median

import matplotlib.pyplot as plt

from harness import ROOT

PAGE = ROOT / "docs/performance.md"
COLOURS = {"Reflexd": "#d9480f", "Triton": "#5c940d"}


def in_turns(rounds, **measures):
    """Calls the functions in turn, so that all meet the same noise."""
    taken = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return dict(zip(measures, zip(*taken, strict=True), strict=True))


def middle(reports, key):
    return median(report[key] for report in reports)


def ratio(ours, peer, key):
    return median(a[key] / b[key] for a, b in zip(ours, peer, strict=True))


def number(value):
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def counted(count, noun):
    return f"{count} {noun}{'' if count == 1 else 's'}"


def times(value):
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"


def target(text, met):
    return f"{text}: {'met' if met else '**missed**'}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def bars(name, title, groups):
    """Plots {group: {server: value}}, and returns the Markdown that shows it."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": name})
    height = 0.4 + sum(0.45 + 0.27 * len(group) for group in groups.values())
    figure, panels = plt.subplots(
        len(groups), figsize=(7, height), layout="constrained", squeeze=False
    )
    figure.suptitle(title, x=0.01, ha="left", size=11, weight="bold")
    for (panel,), (group, values) in zip(panels, groups.items(), strict=True):
        colours = [COLOURS.get(label.split(",")[0], "#868e96") for label in values]
        drawn = panel.barh(list(values), list(values.values()), color=colours)
        panel.bar_label(drawn, map(number, values.values()), padding=3)
        panel.set_title(group, loc="left", size=10)
        panel.set(xticks=[], xmargin=0.15, frame_on=False)
        panel.tick_params(length=0)
        panel.invert_yaxis()
    path = PAGE.parent / "performance" / f"{name}.svg"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    return f"![{title}](performance/{name}.svg)"


def write_section(name, text):
    """Replaces what stands between the two comments that bear this name."""
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    page, found = re.subn(
        f"{start}.*?{end}",
        lambda _: f"{start}{text}\n{end}",
        PAGE.read_text(),
        flags=re.DOTALL,
    )
    assert found == 1, f"{PAGE} has no section {name}"
    PAGE.write_text(page)
