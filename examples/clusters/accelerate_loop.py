"""Train in a loop of your own with Accelerate. Run it again after an interruption, on any number of processes.

accelerate launch --num_processes 2 -m examples.clusters.accelerate_loop FOLDER
"""

from pathlib import Path

import torch
from accelerate import Accelerator

from examples.clusters.task import CHECKPOINT_STEPS, Classifier, make_data, parse_arguments


def save(accelerator, folder):
    """Write the next numbered checkpoint. It gets its name only when every rank has written its part."""
    accelerator.save_state(folder / "unfinished")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "unfinished").rename(folder / f"checkpoint-{len(list(folder.glob('checkpoint-*'))):06}")
    accelerator.wait_for_everyone()


def main():
    arguments = parse_arguments(__doc__)
    accelerator, folder, data = Accelerator(gradient_accumulation_steps=2), Path(arguments.folder), make_data()
    classifier = Classifier(arguments.epochs, arguments.pause)
    model, optimizer, train, val = accelerator.prepare(
        classifier, classifier.configure_optimizers(), data.train_dataloader(), data.val_dataloader()
    )
    if latest := max(folder.glob("checkpoint-*"), default=None):
        accelerator.load_state(latest)  # the loader goes on with the next batch, without skip_first_batches
    accelerator.print(f"Starting in epoch {train.epoch} on {accelerator.num_processes} ranks.", flush=True)

    steps = 0
    for epoch in range(train.epoch, arguments.epochs):
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, epoch))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps += 1
                if steps % CHECKPOINT_STEPS == 0:
                    save(accelerator, folder)
        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(classifier.net(x).argmax(1) == labels) for x, labels, _ in val]
        accelerator.print(f"Epoch {epoch}: accuracy {torch.cat(hits).float().mean():.2f}.")
    accelerator.print(classifier.report(), flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    main()
