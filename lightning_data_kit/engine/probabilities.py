"""From a classifier's scores to a probability for each class, by the user's word on what the scores are."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.outputs import scores_in
from lightning_data_kit.errors import DataError

Scores = Literal["from_logits", "as_given"]

_ROUNDING = 0.02  # of a sum in bfloat16
_TELLING_ROWS, _TELLING_VALUES = 4, 32  # fewer logits may look like probabilities by chance


class Probabilities:
    """Turns scores into columns, and notes whether supposed logits have all looked like probabilities.

    Attributes:
        tally: For each head, how telling its scores so far are if all could be probabilities, and else minus infinity.
    """

    def __init__(self, scores: Scores) -> None:
        self._are_logits = scores == "from_logits"
        self.tally: dict[str, float] = {}

    def of_classes(self, output: Any, classes: Sequence[Any], target: str, prefix: str = "") -> dict[str, NDArray]:
        """Return the likeliest class and each one's probability. Of two classes, a single score is the second's."""
        scores = _as_rows(output)
        if scores.shape[1] == 1 and len(classes) == 2:
            second = self._each_alone(scores, target)
            values = torch.hstack([1 - second, second])
        elif scores.shape[1] == len(classes):
            are_valid = _in_range(scores) and bool(((scores.sum(dim=1) - 1).abs() <= _ROUNDING).all())
            self._note(target, are_valid, len(scores) / _TELLING_ROWS)
            values = scores.softmax(dim=1) if self._are_logits else scores
        else:
            raise DataError(f"predict_step returned {scores.shape[1]} scores a sample for {len(classes)} classes.")
        likeliest = np.array(classes)[values.argmax(dim=1).numpy()]
        return {f"predicted_{target}": likeliest} | _named(values, classes, prefix)

    def of_labels(self, output: Any, labels: Sequence[Any]) -> dict[str, NDArray]:
        """Return the probability of each label, of which a sample may have any number."""
        if (scores := _as_rows(output)).shape[1] != len(labels):
            raise DataError(f"predict_step returned {scores.shape[1]} scores a sample for {len(labels)} labels.")
        return _named(self._each_alone(scores, "labels"), labels, "")

    def _each_alone(self, scores: torch.Tensor, head: str) -> torch.Tensor:
        self._note(head, _in_range(scores), scores.numel() / _TELLING_VALUES)
        return scores.sigmoid() if self._are_logits else scores

    def _note(self, head: str, are_probabilities: bool, weight: float) -> None:
        if self._are_logits:
            self.tally[head] = self.tally.get(head, 0) + (weight if are_probabilities else -np.inf)
        elif not are_probabilities:
            raise DataError(
                "With probabilities='as_given', predict_step must return values from 0 to 1, which add up to 1 over "
                "classes that exclude each other. For logits or log-probabilities pass probabilities='from_logits'."
            )


def refuse_second_softmax(tallies: Sequence[dict[str, float]]) -> None:
    """Refuse supposed logits that have been probabilities on every rank."""
    if any(sum(own.get(head, 0) for own in tallies) >= 1 for head in tallies[0]):
        raise DataError(
            "probabilities='from_logits' would apply a second softmax or sigmoid: all that predict_step has returned "
            "looks like probabilities. Pass probabilities='as_given'. If they are logits, also convert them there."
        )


def no_classes_error(module: Any) -> DataError:
    """Return the error for data whose samples have no classes to name probabilities after."""
    return DataError(
        f"probabilities= needs samples with classes, which this {type(module).__name__} does not list. Leave it out, "
        "and return a dict from predict_step to name columns yourself."
    )


def _as_rows(output: Any) -> torch.Tensor:
    if not isinstance(output := scores_in(output), torch.Tensor):
        raise DataError(f"For probabilities, predict_step must return a tensor, not a {type(output).__name__}.")
    scores = output.detach().cpu()
    if not scores.is_floating_point() or scores.ndim not in (1, 2):
        raise DataError(
            f"For probabilities, predict_step must return scores of shape [B, classes] or [B], not {scores.dtype} "
            f"{list(scores.shape)}. Leave out the argmax."
        )
    if scores.isnan().any():
        raise DataError("predict_step returned a score that is NaN, which is no class's probability.")
    return scores.reshape(len(scores), -1).to(torch.promote_types(scores.dtype, torch.float32))


def _in_range(scores: torch.Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _named(values: torch.Tensor, names: Sequence[Any], prefix: str) -> dict[str, NDArray]:
    return {f"probability_{prefix}{name}": column for name, column in zip(names, values.numpy().T, strict=True)}
