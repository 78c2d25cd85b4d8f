"""Report the images that are blank, dark or blurred."""

import functools

from numpy.typing import NDArray

from lightning_data_kit.inspection import Inspector, Survey, counted
from lightning_data_kit.vision import quality

_OWN_STANDARD_FROM = 20  # images, from which a split is compared with itself alone, as one of night scenes must be
_WORDING = {
    "blank": ("of one plain colour", "Remove these, unless they are meant as empty examples."),
    "dark": ("much darker than the rest", "Remove those in which the labelled things cannot be seen."),
    "blurred": ("much more blurred than the rest", "Remove those in which the labelled things cannot be made out."),
}


def report_quality(inspector: Inspector, survey: Survey, own: NDArray, everything: NDArray) -> None:
    """Add a split's findings, given the `QUALITY` of its images and of all."""
    for name, picked in quality.faults(own, own if len(own) >= _OWN_STANDARD_FROM else everything).items():
        ids, (fault, advice) = survey.ids[picked], _WORDING[name]
        places = map(functools.partial(inspector.place, survey.split), ids.tolist())
        inspector.add(
            f"{name}_image", "warning", survey.split, f"{counted(len(ids), 'image')} {fault}", advice, ids, places
        )
