"""Batches a second of TextDataModule and LanguageModelDataModule, beside DataLoaders over text that is tokenized.

python -m benchmarks.text [--sst2 train.tsv] [--corpus text.txt]
"""

import argparse
import itertools
import logging
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.timing import race, report
from lightning_data_kit import LanguageModelDataModule, TextDataModule


def generated(count, mean_length):
    """Return texts with Zipf's words and log-normal lengths."""
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(np.log(mean_length) - 0.18, 0.6, count)).astype(int)
    words = np.array([f"w{number}" for number in range(50_000)], object)[rng.zipf(1.2, lengths.sum()) % 50_000]
    return {"text": [" ".join(text) for text in np.split(words, np.cumsum(lengths)[:-1])], "label": lengths % 2}


def epochs(loader, least=600):
    """Return a contender that takes whole epochs, of at least so many batches in all."""

    def run():
        return sum(1 for _ in range(-(-least // len(loader))) for _ in map(tuple, loader))

    return run


def pad_tensors(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor([row.shape[0] for row in tokens]), torch.tensor(labels)


def pad_lists(samples):
    return pad_tensors([(torch.tensor(tokens), label) for tokens, label in samples])


class Pools:
    """The usual bucketing: sort pools of 100 batches by length."""

    def __init__(self, lengths, size):
        self.lengths, self.size = np.array(lengths), size

    def __len__(self):
        return -(-len(self.lengths) // self.size)

    def __iter__(self):
        order = torch.randperm(len(self.lengths)).numpy()
        for pool in np.split(order, range(100 * self.size, len(order), 100 * self.size)):
            pool = pool[np.argsort(self.lengths[pool])].tolist()
            yield from (pool[start : start + self.size] for start in range(0, len(pool), self.size))


def padding(loader):
    counts = np.sum([(tokens.numel(), lengths.sum()) for tokens, lengths, _ in loader], axis=0)
    return f"{1 - counts[1] / counts[0]:.1%}"


def texts(title, data, size, **arguments):
    def module(**more):
        return TextDataModule(data, "text", "label", val=None, batch_size=size, cache=False, **arguments, **more)

    start = time.perf_counter()
    next(iter(ours := (kit := module()).train_dataloader()))
    first = time.perf_counter() - start
    lists = [(sample["tokens"].tolist(), int(sample["target"])) for sample in kit.datapipe()]
    tensors = [(torch.tensor(tokens), label) for tokens, label in lists]
    pools = Pools([len(tokens) for tokens, _ in lists], size)
    workers = {"num_workers": 2, "persistent_workers": True}
    loaders = {
        "kit": ours,
        "kit, bucket=False": module(bucket=False).train_dataloader(),
        "DataLoader, lists": DataLoader(lists, size, shuffle=True, collate_fn=pad_lists),
        "DataLoader, lists, 2 workers": DataLoader(lists, size, shuffle=True, collate_fn=pad_lists, **workers),
        "DataLoader, ready tensors": DataLoader(tensors, size, shuffle=True, collate_fn=pad_tensors),
        "DataLoader, ready tensors, bucketed": DataLoader(tensors, batch_sampler=pools, collate_fn=pad_tensors),
    }
    rates = race({name: epochs(loader, 10_000 // size) for name, loader in loaders.items()}, rounds=3)
    report(f"{title}, batches of {size}", rates, "batches/s")
    tokens = sum(len(row) for row, _ in lists)
    print(f"  padding {padding(ours)}, unbucketed {padding(loaders['kit, bucket=False'])}")
    print(f"  {tokens:,} tokens to the first batch in {first:.2f} s")


class Windows:
    """The usual dataset over one tensor of ids."""

    def __init__(self, ids, length):
        self.ids, self.length = ids, length

    def __len__(self):
        return (len(self.ids) - 1) // self.length

    def __getitem__(self, index):
        window = self.ids[index * self.length : (index + 1) * self.length + 1]
        return window[:-1], window[1:]


def language_model(title, path, length, size):
    start = time.perf_counter()
    kit = LanguageModelDataModule(path, length, tokenizer="whitespace", val=None, batch_size=size)
    next(iter(ours := kit.train_dataloader()))
    middle = time.perf_counter()
    with open(path, encoding="utf-8") as lines:
        words = list(itertools.chain.from_iterable([*line.split(), "<eos>"] for line in lines))
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common())}
    ids = torch.from_numpy(np.fromiter(map(numbers.__getitem__, words), np.int64))
    end = time.perf_counter()
    peer = DataLoader(Windows(ids, length), size, shuffle=True)
    report(f"{title}, {size} windows of {length}", race({"kit": epochs(ours), "DataLoader": epochs(peer)}), "batches/s")
    print(f"  {len(ids):,} tokens to the first batch in {middle - start:.2f} s; by hand in memory {end - middle:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", help="a headerless file of a sentence, a tab and a label")
    parser.add_argument("--corpus", help="a plain text file")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    if arguments.sst2:
        texts("SST-2", arguments.sst2, 32, column_names=["text", "label"])
    texts("50,000 texts of 20 tokens", generated(50_000, 20), 256)
    texts("10,000 texts of 250 tokens", long := generated(10_000, 250), 32)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LDK_CACHE_DIR"] = folder
        if arguments.corpus:
            language_model(Path(arguments.corpus).name, arguments.corpus, 35, 20)
        Path(folder, "corpus.txt").write_text("\n".join(long["text"] * 4))
        language_model("Generated text", Path(folder, "corpus.txt"), 512, 32)


if __name__ == "__main__":
    main()
