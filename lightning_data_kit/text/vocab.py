"""The numbering of tokens."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.arguments import as_list, check_choice, check_count
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.text.vectors import read_vectors

PAD, UNK = "<pad>", "<unk>"

_VERSION = 1


class Vocab:
    """Maps tokens to ids and back.

    Special tokens come first. The others are ordered by descending frequency, and then by code point.

    Args:
        freqs: How often each token occurs, or the tokens to count.
        min_freq: Leave out rarer tokens.
        max_size: Keep at most this many tokens, not counting special tokens.
        specials: Tokens that get the ids after ``<pad>`` (0) and ``<unk>`` (1), whether or not they occur.

    Attributes:
        itos: The token of each id.
        stoi: The id of each token. Any other token gives `unk_id`, and is not added.
        freqs: The count of each token. After `loads`, and so after a checkpoint, only of those that have an id.
        pad_id: The id of the padding token.
        unk_id: The id of unknown tokens, or ``None`` if they are an error.

    Example:
        >>> vocab = Vocab("to be or not to be".split(), min_freq=2)
        >>> vocab.decode(vocab.encode(["to", "be", "or"]))
        ['to', 'be', '<unk>']
    """

    def __init__(
        self,
        freqs: Mapping[str, int] | Iterable[str] = (),
        *,
        min_freq: int = 1,
        max_size: int | None = None,
        specials: Sequence[str] = (),
    ) -> None:
        check_count("min_freq", min_freq)
        check_count("max_size", max_size, least=0)
        self.freqs = Counter(freqs)
        first = dict.fromkeys([PAD, UNK, *as_list(specials)])
        words = sorted(token for token, count in self.freqs.items() if count >= min_freq and token not in first)
        words.sort(key=self.freqs.__getitem__, reverse=True)
        self._number([*first, *words[:max_size]], PAD, UNK)

    @classmethod
    def from_tokens(cls, itos: Iterable[str], *, pad: str | None = PAD, unk: str | None = UNK) -> Self:
        """Return a vocabulary of exactly these tokens in this order. If ``pad`` is not among them, id 0 pads."""
        vocab = cls()
        vocab._number(list(itos), pad, unk)
        return vocab

    def _number(self, itos: list[str], pad: str | None, unk: str | None) -> None:
        self.itos = itos
        self.stoi = _Ids(zip(itos, range(len(itos)), strict=True))
        self.pad_id: int = self.stoi.get(pad, 0)
        self.unk_id = self.stoi.unknown = self.stoi.get(unk)

    def __len__(self) -> int:
        return len(self.itos)

    def __iter__(self) -> Any:
        return iter(self.itos)

    def __contains__(self, token: object) -> bool:
        return token in self.stoi

    def __getitem__(self, token: str) -> int:
        return self.stoi[token]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and self.dumps() == other.dumps()

    def __repr__(self) -> str:
        return f"Vocab({len(self):,} tokens)"

    @property
    def blank_id(self) -> int:
        """The one token of an empty text."""
        return self.pad_id if self.unk_id is None else self.unk_id

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """Return the ids of tokens."""
        return [self.stoi[token] for token in tokens]

    def decode(self, ids: Iterable[Any]) -> list[str]:
        """Return the tokens of ids, such as a row of a batch."""
        return [self.itos[int(index)] for index in ids]

    def ids_of(self, types: Iterable[str | int]) -> NDArray:
        """Return the id of each result of a tokenizer, in the smallest type that holds it. A number is its own id."""
        ids = [kind if isinstance(kind, int) else self.blank_id if kind == UNK else self.stoi[kind] for kind in types]
        if not 0 <= min(ids, default=0) <= max(ids, default=0) < len(self):
            raise DataError(
                f"The tokenizer gave ids from {min(ids)} to {max(ids)}, but vocab has {len(self):,} tokens."
            )
        return np.array(ids, np.min_scalar_type(len(self)))

    def vectors(
        self,
        path: PathLike,
        *,
        missing: Literal["zeros", "normal"] = "zeros",
        encoding: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> torch.Tensor:
        """Return a float32 matrix with a row for each id, for ``nn.Embedding.from_pretrained``.

        Args:
            path: A GloVe, word2vec or fastText text file. It may be compressed, in an archive, or at a URL.
            missing: The rows of tokens that the file lacks: zeros, or repeatable draws with the mean and spread of the
                others. The row of `pad_id` stays zero.
            encoding: Of the file. UTF-8 by default.
            storage_options: For fsspec.
        """
        check_choice("missing", missing, ("zeros", "normal"))
        matrix, found = map(torch.from_numpy, read_vectors(path, self.itos, encoding, storage_options))
        if missing == "normal":
            draws = torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0))
            spread, mean = torch.std_mean(matrix[found], correction=0)
            found[self.pad_id] = True
            matrix = torch.where(found[:, None], matrix, draws * spread + mean)
        return matrix

    def dumps(self) -> str:
        """Return the vocabulary as JSON."""
        fields = {"version": _VERSION, "pad_id": self.pad_id, "unk_id": self.unk_id, "tokens": self.itos}
        counts = [int(self.freqs[token]) for token in self.itos]
        return json.dumps({**fields, "counts": counts}, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str | bytes) -> Self:
        """Rebuild a vocabulary from `dumps`."""
        try:
            saved = json.loads(text)
            if saved["version"] > _VERSION:
                raise ValueError(f"it has version {saved['version']}, so upgrade lightning_data_kit")
            tokens = saved["tokens"]
            pad, unk = (None if saved[name] is None else tokens[saved[name]] for name in ("pad_id", "unk_id"))
            vocab = cls.from_tokens(tokens, pad=pad, unk=unk)
            vocab.freqs = +Counter(dict(zip(tokens, saved["counts"], strict=True)))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DataError(f"This is not a vocabulary as Vocab.save writes it: {error}.") from None
        return vocab

    def save(self, path: PathLike, storage_options: dict[str, Any] | None = None) -> None:
        """Write the vocabulary to a JSON file."""
        Location.of(path, storage_options).write("", self.dumps().encode())

    @classmethod
    def load(cls, path: PathLike, storage_options: dict[str, Any] | None = None) -> Self:
        """Read a file written by `save`."""
        return cls.loads(Location.of(path, storage_options).read())


class _Ids(dict[Any, int]):
    unknown: int | None = None

    def __missing__(self, token: str) -> int:
        if self.unknown is None:
            raise DataError(f"The vocabulary has no {token!r}, and no {UNK} to stand for it.")
        return self.unknown
