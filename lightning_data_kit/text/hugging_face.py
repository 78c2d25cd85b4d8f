"""Tokenizers of the ``transformers`` and ``tokenizers`` packages, which bring their own ids and special tokens."""

import copy
import hashlib
import importlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.storage.files import Location
from lightning_data_kit.text.running_text import PIECE, as_a_whole
from lightning_data_kit.text.tokenizing import EOS, Framing, Tokenizer
from lightning_data_kit.text.tokens import Lexicon, Padding, Tokens
from lightning_data_kit.text.vocab import Vocab

_FORMAT = 3  # raise it whenever the same tokenizer comes to give other ids
_USUAL = {
    "eos": ("<|endoftext|>", "</s>", "<eos>", "[EOS]"),
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "unk": ("[UNK]", "<unk>"),
}


class HuggingFace(Tokenizer):
    """Pads and truncates on the tokenizer's sides, but not to its fixed length. The user's object is left alone."""

    vocab: Vocab

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else copy.deepcopy(tokenizer)
        ids = self._tokenizer.get_vocab()
        itos = [f"<unused {index}>" for index in range(max(ids.values()) + 1)]
        for token, index in ids.items():
            itos[index] = token
        eos, pad, unk = (
            getattr(tokenizer, f"{role}_token", None) or next((token for token in usual if token in ids), None)
            for role, usual in _USUAL.items()
        )
        if callable(tokenizer):  # transformers
            side, segment = getattr(tokenizer, "padding_side", "right"), getattr(tokenizer, "pad_token_type_id", 0)
            self.padding = Padding(
                side, segment, "token_type_ids" in getattr(tokenizer, "model_input_names", ["token_type_ids"])
            )
        else:
            padding = _settings(tokenizer, "padding", "direction", "pad_type_id")
            self.padding = Padding(*padding.values())
            self._truncation = _settings(tokenizer, "truncation", "direction", "strategy")
        self._own_ending = [ids[eos]] if eos else []
        self.vocab = Vocab.from_tokens(itos, pad=pad or eos, unk=unk)
        self.name = f"Hugging Face's with {len(itos):,} tokens ({derive(*itos):016x})"
        self.key = hashlib.sha256(pickle.dumps((_FORMAT, tokenizer))).hexdigest()

    def texts(self, columns: Sequence[Sequence[str]], framing: Framing, lexicon: Lexicon) -> Tokens:
        if framing.bos or framing.eos:
            raise DataError("A Hugging Face tokenizer adds its own special tokens. Leave bos_token and eos_token out.")
        ids, segments = self._encoded(columns, framing.max_length, whole_texts=True)
        ids = [row or [self.vocab.blank_id] for row in ids]
        belongs = _flat([row or [0] for row in segments], np.uint8) if len(columns) == 2 else None
        return Tokens(self._codes(ids), np.array([*map(len, ids)]), belongs)

    def document(
        self, blocks: Iterable[str], eos: str | None, lexicon: Lexicon, *, complete: bool = True
    ) -> Iterator[np.ndarray]:
        yield from map(
            self._codes, as_a_whole(blocks, lambda texts: self._encoded([texts], None, whole_texts=False)[0])
        )
        if complete and eos:
            yield self._codes([self._ending(eos)])

    def documents(self, texts: Sequence[str], eos: str | None, lexicon: Lexicon) -> list[np.ndarray]:
        """Tokenize the short ones in one call, which the library spreads over its threads."""
        short = [text for text in texts if len(text) <= PIECE]
        rows = iter(self._encoded([short], None, whole_texts=False)[0] if short else ())
        ending, in_pieces = self._ending(eos) if eos else [], super().documents
        if eos and not ending:
            raise DataError(
                "The tokenizer has no end token to put between the documents. Pass one of its tokens as eos_token, "
                "or eos_token=None to join them without any."
            )
        return [
            self._codes([next(rows), ending]) if len(text) <= PIECE else in_pieces([text], eos, lexicon)[0]
            for text in texts
        ]

    def _ending(self, eos: str) -> list[int]:
        """Return the ids that end a document. The default ``eos_token`` stands for the tokenizer's own."""
        if eos != EOS and eos not in self.vocab:
            raise DataError(f"eos_token={eos!r} is not a token of this tokenizer. Leave it out, or pass one that is.")
        return self._own_ending if eos == EOS else [self.vocab[eos]]

    def _codes(self, rows: list[list[int]]) -> np.ndarray:
        return _flat(rows, np.min_scalar_type(len(self.vocab)))

    def _encoded(self, columns: Sequence[Sequence[str]], longest: int | None, *, whole_texts: bool) -> tuple[Any, Any]:
        """Return each text's ids and type ids. Whole texts get special tokens, and are cut where the model must."""
        tokenizer, paired = self._tokenizer, len(columns) == 2
        if callable(tokenizer):  # transformers
            cut = whole_texts and (longest is not None or tokenizer.model_max_length < 1e9)
            wanted = {"return_token_type_ids": paired, "return_attention_mask": False, "verbose": False}
            found = tokenizer(
                *map(list, columns), add_special_tokens=whole_texts, truncation=cut, max_length=longest, **wanted
            )
            return found["input_ids"], found.get("token_type_ids")
        options: dict[str, Any] = {}
        if hasattr(tokenizer, "no_padding"):  # tokenizers before 1.0
            tokenizer.no_padding()
            if longest or not whole_texts:
                tokenizer.enable_truncation(longest, **self._truncation) if longest else tokenizer.no_truncation()
        else:
            options["padding"] = None
            if longest or not whole_texts:
                options["truncation"] = longest and _imported("tokenizers").Truncation(longest, **self._truncation)
        inputs = list(zip(*columns, strict=True) if paired else columns[0])
        found = tokenizer.encode_batch(inputs, add_special_tokens=whole_texts, **options)
        return [row.ids for row in found], [row.type_ids for row in found if paired]


def adapted(given: Any, storage_options: dict[str, Any] | None) -> HuggingFace | None:
    """Return the Hugging Face tokenizer that an argument is or names, if any."""
    if isinstance(given, str) and given.startswith("hf:") and "://" not in given:
        given = _imported("transformers").AutoTokenizer.from_pretrained(given[3:], trust_remote_code=False)
    elif isinstance(given, str) and given.endswith(".json"):
        given = _imported("tokenizers").Tokenizer.from_str(Location.of(given, storage_options).read().decode())
    return HuggingFace(given) if hasattr(given, "get_vocab") or hasattr(given, "post_processor") else None


def _settings(tokenizer: Any, step: str, *names: str) -> dict[str, Any]:
    """Return some settings of a ``tokenizers`` object's padding or truncation, which before 1.0 are a dict."""
    if not (settings := getattr(tokenizer, step, None)):
        return {}
    return {name: settings[name] if isinstance(settings, dict) else getattr(settings, name) for name in names}


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise DataError(f"This tokenizer needs another package: pip install {package}") from error


def _flat(rows: list[list[int]], dtype: Any) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), dtype)
