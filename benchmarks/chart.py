"""The leads as an SVG bar chart. It brings its own background, so it reads the same on any page."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

from .results import LABELS, Result, format_figure

WIDTH, MARGIN, TOP = 940, 24, 104
METRICS_END, PLOT_START, PLOT_END, OURS_END, THEIRS_END = 448, 464, 720, 788, 858
ROW, BAR, GAP = 22, 14, 12
STYLE = """
text { font: 13px -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #1f2328 }
.page { fill: #fff; stroke: #d0d7de } .rule { stroke: #e4e8ec } .even { stroke: #59636e }
.title { font-size: 18px } .title, .strong { font-weight: 600 }
.note { font-size: 12px; fill: #59636e } .ahead { fill: #1a7f64 } .behind { fill: #c4610f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9da7b3 } .page { fill: #151b23; stroke: #3d444d }
  .rule { stroke: #2a313c } .even { stroke: #9da7b3 } .ahead { fill: #3fb998 } .behind { fill: #f0883e }
}
"""


def _text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" class="{style}"/>'


def draw(results: Sequence[Result]) -> str:
    results = [result for result in results if result.leads()]
    if not results:
        raise ValueError("There is no lead to draw. Run a race with the plugin and at least one rival.")
    longest = max(2.0, *(lead.ratio for result in results for lead in result.leads()))
    unit = (PLOT_END - PLOT_START - 44) / longest  # leaves room for the longest bar's label

    rows: list[str] = []
    y = TOP
    for hardware in dict.fromkeys(result.hardware for result in results):
        rows += [
            _text(MARGIN, y - 10, f"On {hardware}", "note strong"),
            _text(PLOT_START + unit, y - 10, "1\N{MULTIPLICATION SIGN} = a tie", "note", "middle"),
            _text(OURS_END, y - 10, "celery_gpu", "note", "end"),
            _text(THEIRS_END + 8, y - 10, "best rival", "note", "middle"),
        ]
        start = y
        for result in (result for result in results if result.hardware == hardware):
            rows.append(_line(MARGIN, y, WIDTH - MARGIN, y, "rule"))
            rows += _race(result, y + GAP / 2, unit)
            y += 2 * ROW + GAP
        rows.append(_line(PLOT_START + unit, start - 4, PLOT_START + unit, y, "even"))
        y += 40

    height = y - 24
    title = "celery_gpu against hand-tuned Celery"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="8" class="page"/>',
        _text(MARGIN, 38, title, "title"),
        _text(
            MARGIN,
            59,
            "The best rival's time divided by ours, with default settings. A longer bar is better.",
            "note",
        ),
        *rows,
        "</svg>\n",
    ]
    return "\n".join(parts)


def _race(result: Result, top: float, unit: float) -> list[str]:
    parts = [_text(MARGIN, top + 18, result.race, "strong"), _text(MARGIN, top + 35, result.about, "note")]
    leads = result.leads()
    for index, lead in enumerate(leads):
        middle = top + ROW * (index + 0.5 if len(leads) > 1 else 1)
        baseline, end = middle + 4.5, PLOT_START + unit * max(lead.ratio, 0)
        label = f"{lead.ratio:.{1 if lead.ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN}"
        parts += [
            _text(METRICS_END, baseline, LABELS[lead.metric], anchor="end"),
            f'<rect x="{PLOT_START}" y="{middle - BAR / 2}" width="{end - PLOT_START:.1f}" height="{BAR}" '
            f'rx="2" class="{"ahead" if lead.ratio >= 1 else "behind"}"/>',
            _text(max(end, PLOT_START + unit) + 6, baseline, label, "strong"),
            _text(OURS_END, baseline, format_figure(lead.metric, lead.ours), anchor="end"),
            _text(THEIRS_END, baseline, format_figure(lead.metric, lead.theirs), anchor="end"),
            _text(THEIRS_END + 8, baseline, lead.rival, "note"),
        ]
    return parts
