"""Check that a DataModule normalizes its images once, and alike for training and evaluation."""

from typing import Any

from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.normalization_checks import Normalizers, check_same, train_eval_mismatch_error


def in_training(module: Any) -> Normalizers:
    """Return how training's images are normalized."""
    transforms = {"train_transforms": module.train_transforms, "batch_transforms": module.batch_transforms}
    return Normalizers(transforms, module.normalize, overrides(module, "augment") or overrides(module, "augment_batch"))


def check_arguments(module: Any, trains: bool, evaluates: bool) -> None:
    """Refuse arguments that normalize twice, or in only one of training and evaluation."""
    train, evaluation = in_training(module), _in_evaluation(module)
    train.check_once()
    evaluation.check_once()
    if train.normalizers and not evaluation.normalizers and evaluates:
        raise train_eval_mismatch_error(train.normalizers[0][0], "eval_transforms")
    per_sample = Normalizers({"train_transforms": module.train_transforms}, None, overrides(module, "augment"))
    if trains and evaluation.normalizers and not train.normalizers and not per_sample.is_opaque:
        raise train_eval_mismatch_error("eval_transforms", "train_transforms")


def check_against_training(module: Any, given: Normalization, saved: State | None) -> None:
    """Compare evaluation with a checkpoint's training, or else with that of these arguments.

    Args:
        given: What ``normalize`` does.
    """
    if saved is not None:
        check_same(saved.get("normalization"), _in_evaluation(module).statistics(given))
    elif module.train_transforms or module.batch_transforms:
        check_same(in_training(module).statistics(given), _in_evaluation(module).statistics(given))


def _in_evaluation(module: Any) -> Normalizers:
    return Normalizers({"eval_transforms": module.eval_transforms}, module.normalize)
