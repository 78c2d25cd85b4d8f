"""What a part's own ``label_map`` means for masks, and which parts can share a class list."""

import dataclasses

from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.segmentation.drawn import DrawnSource
from lightning_data_kit.segmentation.masks import MaskRules


def with_part_map(rules: MaskRules, label_map: LabelMap) -> MaskRules:
    """Return the rules for mask files whose values a map gives classes, each by its name or its number."""
    numbers = {name: number for number, name in enumerate(rules.names or ())}

    def number_of(label: str) -> int:
        if label not in numbers and not label.isdecimal():
            advice = suggestion(label, numbers) if numbers else "Pass classes=."
            raise DataError(f"label_map has {label!r}, which is neither a mask's value nor a class. {advice}")
        return numbers[label] if label in numbers else int(label)

    pairs = dict(rules.mask_map)
    for label, name in label_map.entries.items():
        value = int(label) if label.isdecimal() else number_of(label)
        pairs[value] = rules.ignore_index if name is None else number_of(name)
    return dataclasses.replace(rules, mask_map=tuple(sorted(pairs.items())))


def check_numbering(layout: Layout, rules: MaskRules) -> None:
    """Refuse mask files beside annotations, unless ``classes`` says which number each name has."""
    if not rules.names and len({isinstance(source, DrawnSource) for source in layout.sources}) > 1:
        raise DataError(
            "Some parts are annotations, which name their classes, and some are mask files, which number them. Pass "
            "classes=[...] in the order of those numbers."
        )
