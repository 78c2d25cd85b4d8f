"""What to say to an argument of torch's DataLoader, Lightning Bolts, torchvision or the like, or a misspelled one."""

import difflib
from collections.abc import Sequence

_FIRST = "data data_dir data_root data_path dataset train_dataset train_data train root path csv_file df dataframe"
_SAME = {
    "val": "val_split val_size val_ratio val_frac val_fraction validation_split validation valid valid_pct val_dataset "
    "val_data val_dir",
    "test": "test_split test_size test_ratio test_frac test_fraction test_dataset test_data test_dir",
    "predict": "predict_dataset predict_data",
    "batch_size": "bs batch train_batch_size per_device_train_batch_size",
    "eval_batch_size": "val_batch_size test_batch_size per_device_eval_batch_size",
    "num_workers": "workers n_workers n_jobs",
    "seed": "generator random_seed",
    "split_seed": "random_state",
    "folds": "k n_splits num_folds n_folds",
    "train_transforms": "augment augmentations",
    "eval_transforms": "val_transforms val_transform test_transforms test_transform",
    "image_size": "img_size imgsz size input_size resolution",
    "images": "img_dir image_dir images_dir",
    "max_length": "max_len max_seq_length max_seq_len",
    "sequence_length": "block_size seq_len seq_length bptt context_length max_length",
    "classes": "class_names",
    "target": "label labels label_column label_col target_column target_col y",
    "text": "text_column text_col text_field",
}
_REASONS = {
    "pin_memory pin_memory_device": "Leave it out: the loader moves batches to the GPU by itself.",
    "persistent_workers": "Leave it out: workers always last from one epoch to the next.",
    "prefetch_factor": "Leave it out: the loader decides how far to read ahead from the size of the batches.",
    "in_order": "Leave it out: batches always come in order.",
    "worker_init_fn": "Leave it out: random draws are seeded for each sample, from seed=.",
    "multiprocessing_context": "Workers follow multiprocessing.set_start_method.",
    "timeout": "Leave it out: a worker that dies raises an error.",
    "collate_fn": "Override collate(self, samples) in a subclass.",
    "transform transforms": "Give train_transforms= for training, and eval_transforms= for the other splits.",
    "target_transform": "label_map= renames classes. For anything else, transform the whole sample.",
    "num_classes vocab_size": "Leave it out: it is found in the data, and is an attribute of the DataModule.",
    "download": "Leave it out: give a path or a URL as the first argument.",
    "rank world_size num_replicas distributed": "Leave it out: the Trainer's ranks share each epoch by themselves.",
    "pad_to_multiple_of": "Give it to batch.to_transformers().",
    "mean std": "For images, give normalize=(mean, std).",
    "sep delimiter": "For a table, give read_options={'sep': ...}.",
}


def advice(name: str, known: Sequence[str]) -> str:
    """Say what to give in place of an unknown argument, given those of the DataModule in order."""
    if name in _FIRST.split():
        return f"The data is the first argument, {known[0]!r}."
    if same := [ours for ours, theirs in _SAME.items() if name in theirs.split() and ours in known]:
        return f"Did you mean {same[0]!r}?"
    if reasons := [reason for names, reason in _REASONS.items() if name in names.split()]:
        return reasons[0]
    close = difflib.get_close_matches(name.casefold(), known, n=1, cutoff=0.75)
    return f"Did you mean {close[0]!r}?" if close else "help() on the class lists all its arguments."
