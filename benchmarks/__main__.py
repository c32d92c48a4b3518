"""The headline figures, and their chart in the docs: `python -m benchmarks`."""

from benchmarks import gateway, spine
from tests.support.programs import REPOSITORY

WIDTH, LABELS, BARS, ROW = 640, 190, 370, 26


def chart(groups):
    """Bars on one scale, under a heading for each group."""
    top = max(rate for rates in groups.values() for rate in rates.values())
    parts, y = [], 0
    for heading, rates in groups.items():
        y += ROW + 6
        parts.append(f'<text x="12" y="{y - 6}" font-weight="bold">{heading}</text>')
        for name, rate in rates.items():
            length, colour = round(BARS * rate / top), "#3b6fe0" if name.startswith("Reach") else "#9aa3b2"
            parts.append(f'<text x="12" y="{y + 17}">{name}</text>')
            parts.append(f'<rect x="{LABELS}" y="{y + 3}" width="{length}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{LABELS + length + 6}" y="{y + 17}">{rate:,.0f}</text>')
            y += ROW
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 12}" font-family="sans-serif"'
    )
    return "\n".join(
        [head + ' font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    groups = {
        "Calls per second on three workers": spine.compare(),
        "Calls per second: a tool that GETs an API": gateway.compare(),
    }
    (REPOSITORY / "docs" / "images" / "performance.svg").write_text(chart(groups))
