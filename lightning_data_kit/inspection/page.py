"""A report as one HTML page, which has no script and loads nothing."""

import html
import importlib.resources
import io
import re
from collections.abc import Mapping

import numpy as np
import PIL.Image

from lightning_data_kit.inspection.figures import Gallery, Section
from lightning_data_kit.inspection.findings import Finding, Place
from lightning_data_kit.inspection.markup import drawn, folded, image, quote, swatch, text

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
_FIGURES_OPEN, _GALLERIES_OPEN = 18, 12
_MOST_CASES, _MOST_TEXT_CASES, _MOST_IN_A_CASE = 6, 3, 4
_FINDINGS_ON_TOP = 5
_COMPARED, _ALIKE = 12, 10  # pixels a side, and the mean difference in gray levels


def document(
    title: str, verdict: str, samples: Mapping[str, int], overview: list[Section], findings: list[Finding]
) -> str:
    """Return the whole page: the verdict, the overview, and then the findings, of which errors come first."""
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    sizes = "".join(f"<span>{swatch(split)} <b>{count:,}</b></span>" for split, count in samples.items())
    if findings:
        top = f'<p class="verdict {findings[0].severity}"><a href="#findings">{text(verdict)} See the findings</a></p>'
        links = (
            f'<li class="{it.severity}"><a href="#finding-{number}">{_heading(it)}</a>'
            for number, it in enumerate(findings[:_FINDINGS_ON_TOP])
        )
        top += f'<ul class="summary">{"".join(links)}</ul>'
    else:
        top = f'<p class="verdict ok">{text(verdict)}</p>'
    lines = [
        _HEAD,
        f"<title>{text(title)}</title><style>{style}</style>",
        f'<header><h1>{text(title)}</h1>{top}<div class="sizes">{sizes or "Nothing could be read."}</div></header>',
        *map(_section, overview),
    ]
    if findings:
        cards = "".join(_finding(finding, number) for number, finding in enumerate(findings))
        lines.append(f'<section id="findings"><h2>Findings</h2><div class="figures">{cards}</div></section>')
    return "\n".join([*lines, "</html>\n"])


def framed(page: str) -> str:
    """Return a page in a frame, which keeps its style out of a notebook's."""
    inner = html.escape(page.replace('<a href="#', '<a href="about:srcdoc#'))  # or it would load the notebook
    return f'<iframe sandbox srcdoc="{inner}" style="width: 100%; height: 44em; border: 0"></iframe>'


def _section(section: Section) -> str:
    figures = list(map(drawn, section.figures))
    shown = _GALLERIES_OPEN if any(isinstance(figure, Gallery) for figure in section.figures) else _FIGURES_OPEN
    if len(figures) <= 2 * shown:
        shown = len(figures)
    first, rest = (f'<div class="figures">{"".join(some)}</div>' for some in (figures[:shown], figures[shown:]))
    more = folded(f"{len(figures) - shown:,} more", rest) if figures[shown:] else ""
    note = f'<p class="note">{text(section.note)}</p>' if section.note else ""
    return f"<section><h2>{text(section.title)}</h2>{note}{first}{more}</section>"


def _heading(finding: Finding) -> str:
    return f"<b>{finding.severity.title()}</b> in {text(finding.split)}: {text(finding.summary)}"


def _finding(finding: Finding, number: int) -> str:
    pictured = _unlike([place for place in finding.places if place.thumbnails])[:_MOST_CASES]
    pictured += [place for place in finding.places if len(place.excerpts) > 1][:_MOST_TEXT_CASES]
    lines = [text(place.text) for place in finding.places if not any(place is it for it in pictured)]
    if 0 < len(finding.places) < finding.count:
        lines.append(f"... and {finding.count - len(finding.places):,} more")
    rest = f"<ul>{''.join(f'<li>{line}' for line in lines)}</ul>" if lines else ""
    if pictured:
        more = folded(f"{finding.count - len(pictured):,} more", rest) if lines else ""
        rest = f'<div class="cases">{"".join(map(_case, pictured))}</div>{more}'
    advice = re.sub("`([^`\n]+)`", r"<code>\1</code>", "\n".join(map(text, finding.advice.splitlines())))
    body = f"<h3>{_heading(finding)}</h3><p>{advice}</p>{rest}"
    return f'<article class="finding {finding.severity}" id="finding-{number}">{body}</article>'


def _case(place: Place) -> str:
    images = "".join(image(jpeg, place.text) for jpeg in place.thumbnails[:_MOST_IN_A_CASE])
    quotes = "".join(map(quote, place.excerpts))
    return f"<figure><div>{images}{quotes}</div><figcaption>{text(place.text)}</figcaption></figure>"


def _unlike(places: list[Place]) -> list[Place]:
    """Keep the first of the places whose thumbnails look nearly the same."""
    kept: list[tuple[Place, np.ndarray]] = []
    for place in places:
        with PIL.Image.open(io.BytesIO(place.thumbnails[0])) as picture:
            small = np.asarray(picture.convert("RGB").resize((_COMPARED, _COMPARED)), float)
        if all(np.abs(small - other).mean() > _ALIKE for _, other in kept):
            kept.append((place, small))
    return [place for place, _ in kept]
