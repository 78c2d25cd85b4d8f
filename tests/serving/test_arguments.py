"""Every argument of a DataModule is either served, or known to leave the batch of a new input alone."""

import inspect

import pytest

import lightning_data_kit as ldk
from lightning_data_kit.serving.spec import server_class

TASKS = {
    "DataModule": None,
    "DatasetDataModule": None,
    "StreamDataModule": None,
    "CombinedDataModule": None,
    "ImageDataModule": "images",
    "ShardDataModule": "images",
    "ImageClassificationDataModule": "classification",
    "DetectionDataModule": "detection",
    "SegmentationDataModule": "segmentation",
    "TabularDataModule": "table",
    "TimeSeriesDataModule": "series",
    "TextDataModule": "text",
    "LanguageModelDataModule": "language_model",
}

SHARED = """
    data val test val_sets test_sets predict stratify group_by order_by split_column folds fold split_seed
    batch_size global_batch_size eval_batch_size drop_last shuffle sampler batch_sampler split_batches seed
    train_transforms batch_transforms num_workers cache on_error on_resume_conflict storage_options
"""
VOCABULARY = "vocab min_freq max_size specials"

# By task: what finds and reads the training files, what acts only on targets or on the order, and what is fitted.
NOT_SERVED = {
    "images": ["shards image_key extra_keys disk_cache_gb"],
    "classification": [
        "images val_images test_images predict_images image_key encoding column_names read_options disk_cache_gb",
        "target label_separator views",
        "task classes label_map",
    ],
    "detection": [
        "annotations images val_images test_images columns box_format unlisted encoding read_options disk_cache_gb",
        "keypoint_pairs aspect_grouping repeat_threshold",
        "classes label_map background",
    ],
    "segmentation": [
        "shards images masks image_key mask_key extra_keys image_suffix mask_suffix columns unlisted encoding",
        "disk_cache_gb palette mask_map",
        "num_classes classes label_map",
    ],
    "table": [
        "missing_target weight",
        "target task numeric categorical dates vectors tags drop missing scale encode min_count scale_target",
        "classes label_map",
    ],
    "series": ["gap stride eval_stride"],
    "text": [
        "column_names line_pattern read_options encoding",
        "target skip_labels max_tokens bucket",
        f"task classes label_map {VOCABULARY}",
    ],
    "language_model": ["text encoding", "sequence_length", VOCABULARY],
}


def test_every_datamodule_is_listed():
    assert {name for name in ldk.__all__ if name.endswith("DataModule")} == TASKS.keys()


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task])
def test_every_argument_is_classified(name):
    """If a new one changes an evaluation batch, add it to the kind's `preprocessing_defaults`, else to `NOT_SERVED`."""
    served = server_class(TASKS[name]).kind_class.preprocessing_defaults.keys()
    others = set(" ".join([SHARED, *NOT_SERVED[TASKS[name]]]).split())
    assert not served & others
    assert not inspect.signature(getattr(ldk, name)).parameters.keys() - served - others
