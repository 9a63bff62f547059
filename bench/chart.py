"""The headline times as bars, in an SVG file."""

from html import escape

from bench.report import Figure, number
from bench.results import Results

# A page's theme is unknown to an image, so the background is clear and each colour suits white and black.
TEXT, OURS, THEIRS = "#737d8c", "#2f81f7", "#9aa4b2"
WIDTH, BARS_START, LONGEST, ROW = 640, 195, 365, 22


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>'


def bar(figure: Figure, y: int, scale: float, colour: str) -> list[str]:
    low, high = (BARS_START + scale * extreme(figure.samples) for extreme in (min, max))
    length = max(scale * figure.value, 2)
    shown = figure.value / 1000 if figure.unit == "ms" else figure.value
    return [
        text(BARS_START - 8, y, figure.bar, 'text-anchor="end"'),
        f'<rect x="{BARS_START}" y="{y - 12}" width="{length:.1f}" height="15" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#59636e" stroke-width="2"/>',
        text(high + 8, y, f"{number(shown)} s"),
    ]


def draw(results: Results) -> str:
    """One group for each scenario, on a scale of its own. The baseline's bar comes last."""
    setting = results.setting
    titles = {
        "catch-up": f"Catching up on {setting.changes:,} changes",
        "debezium": f"Catching up on {setting.changes:,} changes, beside Debezium",
        "small-update": f"{setting.changes // 100:,} random updates",
        "copy": "First copy",
        "incremental": "Daily revenue, after 0.5% of the rows changed",
    }
    parts, y = [], 0
    for name, title in titles.items():
        if name not in results.scenarios:
            continue
        figures = [figure for figure in results.scenarios[name].figures if figure.bar]
        scale = LONGEST / max(max(figure.samples) for figure in figures)
        y += ROW
        parts.append(text(8, y, title, 'font-size="14" font-weight="bold"'))
        for figure in figures:
            y += ROW
            parts += bar(figure, y, scale, THEIRS if figure is figures[-1] else OURS)
        y += 10
    if not parts:
        raise ValueError(f"the chart needs one of these scenarios: {', '.join(titles)}")
    for line in ("Shorter is better. Medians and ranges; each group has its own scale.", str(setting)):
        y += 17
        parts.append(text(8, y, line, 'font-size="12"'))
    size = f'width="{WIDTH}" height="{y + 10}" viewBox="0 0 {WIDTH} {y + 10}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([head, "<title>waldelta's times beside its baselines</title>", *parts, "</svg>\n"])
