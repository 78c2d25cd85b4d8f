import numpy as np
import torch

import lightning_data_kit as ldk


def checkpoint(module, path, **more):
    """Save a DataModule as a Trainer does."""
    torch.save(
        {type(module).__qualname__: module.state_dict(), "datamodule_hyper_parameters": module.hparams, **more}, path
    )
    return path


def served(module, folder, **arguments):
    """Return a Preprocessor that has been through a checkpoint and its own file."""
    ldk.Preprocessor.from_checkpoint(checkpoint(module, folder / "last.ckpt"), **arguments).save(folder / "saved.json")
    return ldk.Preprocessor.load(folder / "saved.json", **arguments)


def evaluated(module):
    (batch,) = module.predict_dataloader()
    return batch


def assert_same(batch, expected):
    """Compare every tensor and array, bit for bit."""
    assert type(batch) is type(expected)
    arrays = {name: it for name, it in vars(expected).items() if isinstance(it, torch.Tensor | np.ndarray)}
    assert len(arrays) > 1
    for name, wanted in arrays.items():
        found, wanted = np.asarray(getattr(batch, name)), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        assert found.tobytes() == wanted.tobytes(), name
