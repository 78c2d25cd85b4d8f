"""Copy-paste: objects are cut out of one sample by their masks, and laid over another."""

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.instances import Instances
from lightning_data_kit.vision.resampling import Size, size_of
from lightning_data_kit.vision.samples import Sample


def pasted(sample: Sample, donor: Sample, schema: Schema, min_visibility: float, rng: np.random.Generator) -> Sample:
    """Return a sample with about half of a donor's objects, and at least one, in the places that they have there.

    Crowds are never pasted. The sample's own objects lose what is covered, and are dropped if too little is left.
    """
    canvas, count = size_of(sample["image"]), len(donor["boxes"])
    if not len(rows := np.flatnonzero(np.asarray(donor.get("iscrowd", np.zeros(count))) == 0)):
        return sample
    draws = rng.random(len(rows))
    donor = schema.select(donor, rows[draws <= max(draws.min(), 0.5)])
    donor["masks"], cover = _drawn(donor, schema, canvas), np.zeros(canvas, bool)
    for patch in donor["masks"].patches():
        cover[patch.region] |= patch.pixels > 0
    joined = schema.join([_covered(sample, cover, schema, min_visibility), donor])
    for name in ("image", *schema.per_image_fields(sample)):
        joined[name] = sample[name].copy()
        for patch in donor["masks"].patches():
            inside = np.expand_dims(patch.pixels > 0, tuple(range(2, joined[name].ndim)))
            np.copyto(joined[name][patch.region], donor[name][patch.region], where=inside)
    return joined


def _covered(sample: Sample, cover: NDArray[np.bool_], schema: Schema, min_visibility: float) -> Sample:
    if not len(sample["boxes"]):
        return sample
    sample = {**sample, "masks": _drawn(sample, schema, size_of(cover))}
    left = {**sample, **{name: own.covered(sample[name], cover) for name, own in schema.fields_in(sample).items()}}
    before, after = (np.array([np.count_nonzero(it.pixels) for it in own["masks"].patches()]) for own in (sample, left))
    left = schema.tightened(left, after < before, size_of(cover))
    return schema.drop_empty(schema.select(left, np.flatnonzero(after >= min_visibility * before)))


def _drawn(sample: Sample, schema: Schema, canvas: Size) -> Instances:
    return Instances.of(schema.fields["masks"].finish(sample["masks"], canvas).patches(), canvas)
