from lightning_data_kit import DetectionDataModule


def detection(data, **arguments):
    return DetectionDataModule(data, **{"val": None, "num_workers": 0, "image_size": 64, "seed": 0} | arguments)


def objects_of(module, split="train"):
    """Return each image's boxes in its own pixels, and its class names, in the order of the ids."""
    found = {}
    for batch in module.loader(split):
        boxes = batch.to_original([target["boxes"] for target in batch.targets])
        for index, own, target in zip(batch.ids.tolist(), boxes, batch.targets, strict=True):
            found[index] = own.round(decimals=2).tolist(), [module.classes[label] for label in target["labels"]]
    return [found[index] for index in sorted(found)]
