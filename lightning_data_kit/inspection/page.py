"""A report as HTML. Whatever comes from the data goes through `_text`."""

import base64
import html

from lightning_data_kit.engine.wording import printable
from lightning_data_kit.inspection.findings import Chart, Finding, Place

_BARS = 100
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 62em; margin: auto;
  padding: 1em; overflow-wrap: anywhere }
h2 { font-size: 1.05em; margin: .3em 0 }
section { margin: 1.6em 0 }
.error, .warning { border-left: 4px solid #b35900; padding: .4em 1em; background: #f6f8fa }
.error { border-color: #cf222e }
.error b { color: #cf222e } .warning b { color: #b35900 }
p { white-space: pre-wrap; margin: .4em 0 }
li { font: 13px/1.6 ui-monospace, monospace; list-style: none } ul { padding: 0 }
figure { display: inline-block; vertical-align: top; width: 21em; margin: .4em 1em .4em 0 }
figure, td { font-size: 13px } img { margin-right: 4px }
table { width: 100%; border-collapse: collapse; table-layout: fixed }
th { text-align: left } td, th { padding: 1px 1em 1px 0 }
i { display: inline-block; height: .9em; margin-right: .4em; background: #4078c0; vertical-align: middle }
</style>"""


def document(title: str, verdict: str, findings: list[Finding], charts: list[Chart]) -> str:
    """Return the whole page."""
    top = f"<title>{_text(title)}</title><h1>{_text(title)}</h1><p>{_text(verdict)}</p>"
    return "\n".join([_HEAD, top, *map(_finding, findings), *map(_chart, charts), "</html>\n"])


def framed(page: str) -> str:
    """Return a page in a frame, which keeps its style out of a notebook's."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width: 100%; height: 36em; border: 0"></iframe>'


def _text(value: object) -> str:
    return html.escape(printable(value))


def _finding(finding: Finding) -> str:
    figures = "".join(_figure(place) for place in finding.places if place.thumbnails)
    lines = [_text(place.text) for place in finding.places if not place.thumbnails]
    if 0 < len(finding.places) < finding.count:
        lines.append(f"... and {finding.count - len(finding.places):,} more")
    advice = "\n".join(map(_text, finding.advice.splitlines()))
    return (
        f'<section class="{finding.severity}"><h2><b>{finding.severity.title()}</b> in {finding.split}: '
        f"{_text(finding.summary)}</h2><p>{advice}</p>{figures}<ul>{''.join(f'<li>{line}' for line in lines)}</ul>"
        "</section>"
    )


def _figure(place: Place) -> str:
    images = (f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(it).decode()}">' for it in place.thumbnails)
    return f"<figure>{''.join(images)}<figcaption>{_text(place.text)}</figcaption></figure>"


def _chart(chart: Chart) -> str:
    """Draw each split's bars to a scale of its own, so that the shapes can be compared."""
    rows = ["".join(f"<th>{name}" for name in ("", *chart.counts))]
    columns = [(counts, max(*counts, 1)) for counts in chart.counts.values()]
    for row, label in enumerate(chart.labels[:_BARS]):
        bars = (f'<td><i style="width: {0.65 * counts[row] / top:.1%}"></i>{counts[row]:,}' for counts, top in columns)
        rows.append(f"<td>{_text(label)}{''.join(bars)}")
    if len(chart.labels) > _BARS:
        rows.append(f"<td>... and {len(chart.labels) - _BARS:,} more")
    return f"<section><h2>{_text(chart.title)}</h2><table>{''.join(f'<tr>{row}' for row in rows)}</table></section>"
