"""The tables and the plot of a run of compare.py."""

import math
import textwrap
from html import escape

from results import (
    COMPILED,
    COMPILED_TARGETS,
    MEMORY_TARGET,
    PEERS,
    ROWS,
    SHARDING_TARGET,
    THREADS,
    US,
    USUAL_COMPILED_TARGETS,
    Results,
    Series,
)

PROGRAMS = {US: US} | PEERS


def three_digits(number: float) -> str:
    return f"{number:.{max(0, 2 - math.floor(math.log10(number)))}f}"


def conditions(results: Results) -> str:
    sizes = {"batch": results.batch, "width": results.width}
    chosen = "".join(f", {name} {size}" for name, size in sizes.items() if size)
    return f"{THREADS} cores of {results.processor}{chosen}"


# Tables


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def time_cell(series: Series | None) -> str:
    if not series or series.failure:
        return "failed" if series else "-"
    spread = (max(series.times) - min(series.times)) / 2 / series.median
    return three_digits(series.median) + (f" ±{spread:.0%}" if len(series.times) > 1 else "")


def memory_cell(series: Series | None) -> str:
    if not series or series.failure:
        return "failed" if series else "-"
    return str(series.peak_mib)


def verdict(ratio: float, target: float, met: bool) -> list[str]:
    return [f"{ratio:.2f}x", f"{target:.3g}x, {'met' if met else '**missed**'}"]


def speed_table(results: Results) -> str:
    lines = []
    for row in results.rows:
        cells = [ROWS[row].title, *(time_cell(results.find(row, name)) for name in PROGRAMS)]
        ours, fastest = results.finished(row, US), results.fastest_peer(row)
        if ours and fastest:
            ratio = fastest.median / ours.median
            target = ROWS[row].target if results.has_usual_sizes(row) else 1
            lines.append([*cells, fastest.name, *verdict(ratio, target, ratio >= target)])
        else:
            lines.append([*cells, "-", "-", "-"])
    return table(["Step, ms", *PROGRAMS.values(), "Fastest peer", "Speed-up", "Target"], lines)


def compiled_table(results: Results) -> str:
    lines = []
    for row in results.rows:
        compiled = results.finished(row, COMPILED)
        if not compiled:
            continue
        cells = [ROWS[row].title, time_cell(compiled), memory_cell(compiled)]
        usual = results.has_usual_sizes(row) or ROWS[row].workload == "tiny"
        name = "tiny" if ROWS[row].workload == "tiny" else row
        targets = COMPILED_TARGETS.get(name if usual else "", USUAL_COMPILED_TARGETS)
        others = results.finished(row, US), results.fastest_peer(row)
        for other, target in zip(others, targets, strict=True):
            ratio = other.median / compiled.median if other else None
            if ratio and target:
                cells += verdict(ratio, target, ratio >= target)
            else:
                cells += [f"{ratio:.2f}x" if ratio else "-", "-"]
        lines.append(cells)
    header = ["Compiled", "ms", "MiB", "Over eager", "Target", "Over the fastest peer", "Target"]
    return table(header, lines) if lines else ""


def sharding_table(results: Results) -> str:
    lines = []
    for row in results.rows:
        style = ROWS[row].own_style
        split, whole = results.finished(row, US, style), results.finished(row, US, "")
        if style and split and whole:
            ratio = split.median / whole.median
            cells = [f"{ROWS[row].workload}, {style}", time_cell(split), time_cell(whole)]
            lines.append([*cells, *verdict(ratio, SHARDING_TARGET, ratio <= SHARDING_TARGET)])
    header = ["Our step, ms", f"{THREADS} devices", "1 device", "Ratio", "At most"]
    return table(header, lines) if lines else ""


def memory_table(results: Results) -> str:
    lines = []
    for row in results.rows:
        cells = [ROWS[row].title, *(memory_cell(results.find(row, name)) for name in PROGRAMS)]
        ours, torch = results.finished(row, US), results.finished(row, "torch")
        if ours and torch and not ROWS[row].style:
            ratio = ours.peak_mib / torch.peak_mib
            share, target = verdict(ratio, MEMORY_TARGET, ratio <= MEMORY_TARGET)
            lines.append([*cells, share, target if row == "gpt" else "-"])
        else:
            lines.append([*cells, "-", "-"])
    return table(["Peak memory, MiB", *PROGRAMS.values(), "Of PyTorch's", "At most"], lines)


def markdown(results: Results) -> str:
    versions = dict.fromkeys(f"{s.name} {s.version}" for s in results.series if s.version)
    notes = [
        f"On {conditions(results)}, with {', '.join(versions) or 'unknown versions'}.",
        f"Each time is the median of {results.rounds} alternating round(s) of about "
        f"{results.seconds:g} s (libtorch: 2 s), ± half their range.",
        f"Memory is the resident peak of one process; on {THREADS} devices PyTorch has {THREADS}.",
    ]
    if any(not results.find(row, peer) for row in results.rows for peer in PEERS):
        notes.append("A dash means that the program was not run.")
    if not results.losses_checked:
        notes.append("The losses were not checked.")
    failures = [
        f"**{s.name} failed** in {s.row} ({s.style or 'one device'}):\n\n"
        + textwrap.indent(s.failure, "    ")
        for s in results.series
        if s.failure
    ]
    tables = [make(results) for make in (speed_table, compiled_table, sharding_table, memory_table)]
    return "\n\n".join(filter(None, [*tables, "\n".join(notes), *failures]))


# The plot: a panel of bars for each row, on a background of its own so that any page suits it.

MARGIN, HEADING, PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, LINE = 20, 66, 400, 100, 215, 19
INK, FAINT_INK, OUR_COLOUR, PEER_COLOUR = "#1f2328", "#59636e", "#0969da", "#afb8c1"


def text(x: float, y: float, words: str, fill: str = INK, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {more}>{escape(words)}</text>'


def bars_of(results: Results, row: str) -> list[Series]:
    return [series for name in PROGRAMS if (series := results.find(row, name))]


def panel(results: Results, row: str, x: int, y: int) -> list[str]:
    bold = 'font-weight="600"'
    parts = [text(x, y, ROWS[row].title, INK, bold)]
    ours, fastest = results.finished(row, US), results.fastest_peer(row)
    if ours and fastest:
        speed = f"{fastest.median / ours.median:.2f}× speed-up"
        parts.append(text(x + PANEL_WIDTH - 30, y, speed, OUR_COLOUR, 'text-anchor="end"'))

    bars, left = bars_of(results, row), x + LABEL_WIDTH
    scale = LONGEST_BAR / max((max(s.times) for s in bars if not s.failure), default=1)
    for series in bars:
        y += LINE
        ink, colour = (INK, OUR_COLOUR) if series.program == US else (FAINT_INK, PEER_COLOUR)
        parts.append(text(left - 8, y, series.name, ink, 'text-anchor="end"'))
        if series.failure:
            parts.append(text(left, y, "failed", ink))
            continue
        low, high = (left + scale * pick(series.times) for pick in (min, max))
        parts += [
            f'<path d="M{left} {y - 11}h{scale * series.median:.1f}v13H{left}z" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="{INK}"/>',
            text(high + 6, y, three_digits(series.median), ink),
        ]
    return parts


def svg(results: Results) -> str:
    title = "Milliseconds for one training step, and the speed-up over the fastest peer"
    subtitle = f"float32, on {conditions(results)}. Lines span the rounds."
    parts = [
        text(MARGIN, 30, title, INK, 'font-size="16" font-weight="600"'),
        text(MARGIN, 49, subtitle, FAINT_INK),
    ]
    y = HEADING
    for first in range(0, len(results.rows), 2):
        pair = results.rows[first : first + 2]
        for column, row in enumerate(pair):
            parts += panel(results, row, MARGIN + column * PANEL_WIDTH, y + 14)
        y += LINE * max(len(bars_of(results, row)) for row in pair) + 34
    width = MARGIN + 2 * PANEL_WIDTH
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" role="img" '
            f'viewBox="0 0 {width} {y}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
            f"<title>{title}</title>",
            f'<rect x="0.5" y="0.5" width="{width - 1}" height="{y - 1}" rx="8" fill="#fff" '
            'stroke="#d1d9e0"/>',
            *parts,
            "</svg>\n",
        ]
    )
