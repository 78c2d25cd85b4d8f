"""Score a pretrained DETR through `DetectionDataModule`, and through its own image processor.

Run as ``python -m benchmarks.detr FOLDER``, where the folder has ``images`` and YOLO ``labels`` of COCO's 80 classes.
It needs transformers, timm and pycocotools, and downloads facebook/detr-resnet-50.
"""

import argparse
from pathlib import Path

import PIL.Image
import torch
from torchmetrics.detection import MeanAveragePrecision
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import lightning_data_kit as ldk

MODEL = "facebook/detr-resnet-50"
UNUSED_IDS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
COCO_IDS = torch.tensor([number for number in range(1, 91) if number not in UNUSED_IDS])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--shortest-side", type=int, default=800)
    args = parser.parse_args()
    size = {"shortest_edge": args.shortest_side, "longest_edge": args.shortest_side * 1333 // 800}
    processor = AutoImageProcessor.from_pretrained(MODEL, size=size)
    model = AutoModelForObjectDetection.from_pretrained(MODEL, use_kernels=False).eval()
    data = ldk.DetectionDataModule(
        args.folder / "labels",
        args.folder / "images",
        classes=[str(number) for number in range(len(COCO_IDS))],
        background=False,
        val=None,
        shuffle=False,
        resize="shortest_side",
        image_size=size["shortest_edge"],
        max_side=size["longest_edge"],
        normalize="imagenet",
        batch_size=args.batch_size,
        num_workers=0,
    )
    ours, theirs = MeanAveragePrecision(), MeanAveragePrecision()
    with torch.no_grad():
        for batch in data.train_dataloader():
            truth = [{**own, "labels": COCO_IDS[own["labels"]]} for own in batch.to_original(batch.targets)]
            results = processor.post_process_object_detection(model(**batch.to_transformers()), threshold=0)
            ours.update(batch.to_original(batch.from_transformers(results)), truth)
            pictures = [PIL.Image.open(args.folder / "images" / name).convert("RGB") for name in batch.names]
            outputs = model(**processor(pictures, return_tensors="pt"))
            theirs.update(processor.post_process_object_detection(outputs, 0, batch.original_sizes), truth)
    print(
        f"mAP through the DataModule {ours.compute()['map']:.3f}, through the processor {theirs.compute()['map']:.3f}"
    )

    inputs = batch.to_transformers()
    optimizer, losses = torch.optim.AdamW(model.class_labels_classifier.parameters(), 1e-2), []
    model.model.requires_grad_(False)
    for _ in range(3):
        losses.append(model(**inputs).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    print("Losses while the head is trained on one batch:", *(f"{loss.item():.2f}" for loss in losses))


if __name__ == "__main__":
    main()
