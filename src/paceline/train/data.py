"""From text files to batches of tokens. Imports no JAX."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.train.config import BYTE_VALUES, Config
from paceline.train.errors import ConfigError, import_optional
from paceline.train.hub import fetch

Tokens = NDArray[np.int32]

# Every process holds all the tokens.
MAX_BYTES = 1 << 30
_HELD_OUT_SHARE = 0.05
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
# A tokenizer needs a hundred times a text's size, so long ones are cut before a space.
_PIECE = re.compile(r"(?s).{1,65536}\Z|.{1,65536}(?<!\s)(?= )|.{1,65536}")


def reference_text() -> bytes:
    """The language reference that comes with this Python. It differs between versions of Python."""
    text = " ".join(topics[name] for name in sorted(topics))
    # A window that falls on the rules of a table makes the loss jump as if training had diverged.
    return " ".join(re.sub(r"[-=+*~]{3,}", " ", text).split()).encode()


def read_documents(path: Path, field: str, *, option: str) -> Iterator[str]:
    """Yield a file's documents: a text file is one, and JSON Lines has one a line, under `field`."""
    found = False
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of 1 GiB. Give a sample of it.", option=option)
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in _JSON_SUFFIXES:
                lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                texts: Iterable[str] = (_json_text(line, field, f"line {n} of {path}", option) for n, line in lines)
            else:
                texts = [file.read()]
            for text in filter(str.strip, texts):
                found = True
                yield text
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Give a text file.", option=option) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.", option=option) from None
    if not found:
        raise ConfigError(f"{path} holds no text. Give a file with some.", option=option)


def _json_text(line: str, field: str, place: str, option: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise ConfigError(f"{place} is not JSON ({cause}). Write one object a line.", option=option) from None
    keys = {key.lower(): key for key in record} if isinstance(record, dict) else {}
    text = record.get(field, record[keys[field.lower()]]) if field.lower() in keys else None
    if not isinstance(text, str):
        has = f"Its keys are {', '.join(list(keys.values())[:8])}" if keys else "It needs an object"
        raise ConfigError(f"{place} has no text under '{field}'. {has}: mend it, or set text_field.", option=option)
    return text.encode(errors="replace").decode()  # JSON allows half of a surrogate pair.


def load_tokenizer(config: Config) -> Any:
    """Load the config's tokenizer, and check that the model's vocabulary holds it."""
    source = str(config.tokenizer)
    path = Path(source) if Path(source).is_file() else fetch(source, "tokenizer*.json", option="tokenizer")
    path = path / "tokenizer.json" if path.is_dir() else path
    tokenizers = import_optional("tokenizers", option="tokenizer")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # noqa: BLE001 - it raises no narrower kind.
        remedy = "Set tokenizer to a tokenizer.json, or to 'bytes'."
        raise ConfigError(f"cannot load {path}: {error}. {remedy}", option="tokenizer") from None
    if (size := tokenizer.get_vocab_size()) > config.shape.vocab_size:
        raise ConfigError(
            f"{source} has {size} tokens, and the model {config.shape.vocab_size}. Set vocab_size to {size}.",
            option="tokenizer",
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encoder(config: Config) -> Callable[[str], Tokens]:
    """A function from one document to its tokens, with those that mark its start and end."""
    if config.tokenizer in (None, "bytes"):
        if config.shape.vocab_size < BYTE_VALUES:
            raise ConfigError(f"bytes need a vocabulary of {BYTE_VALUES}. Give a tokenizer.", option="tokenizer")
        return lambda text: np.frombuffer(f"{text}\n".encode(), np.uint8).astype(np.int32)
    tokenizer = load_tokenizer(config)
    ends = [token for token in map(tokenizer.token_to_id, _END_OF_TEXT) if token is not None][:1]
    starts = [token for token in tokenizer.encode("").ids if token not in ends]

    def encode(text: str) -> Tokens:
        pieces = (tokenizer.encode(piece[0], add_special_tokens=False).ids for piece in _PIECE.finditer(text))
        return np.concatenate([np.array(ids, np.int32) for part in ([starts], pieces, [ends]) for ids in part])

    return encode


class Corpus:
    """Documents packed end to end and cut into windows, each with one more token for its last target."""

    def __init__(self, config: Config, default_text: str) -> None:
        encode, self._config = _encoder(config), config

        def windows(path: str | None, option: str) -> Tokens:
            documents = read_documents(Path(path), config.text_field, option=option) if path else [default_text]
            tokens = np.concatenate([encode(document) for document in documents])
            least = 2 if option == "data" and config.eval_every and not config.eval_data else 1
            if len(tokens) <= least * config.seq_len:
                raise ConfigError(
                    f"{path or 'the built-in text'} has {len(tokens)} tokens, and seq_len {config.seq_len} needs "
                    f"{least * config.seq_len + 1}. Give more text, or lower seq_len.",
                    option=option,
                )
            return np.lib.stride_tricks.sliding_window_view(tokens, config.seq_len + 1)[:: config.seq_len]

        self.training = self.held_out = windows(config.data, "data")
        if config.eval_data:
            self.held_out = windows(config.eval_data, "eval_data")
        elif config.eval_every:
            self.training, self.held_out = np.split(self.training, [int(len(self.training) * (1 - _HELD_OUT_SHARE))])

    def batch(self, step: int, size: int) -> Tokens:
        """A step's windows. Each pass has an order of its own. The step alone decides, so a run resumes exactly."""
        count = len(self.training)
        places = (divmod(index, count) for index in range(step * size, (step + 1) * size))
        return self.training[[_epoch_order(self._config.seed, epoch, count)[place] for epoch, place in places]]

    def fingerprint(self) -> str:
        """A count and checksum of the training windows, by which a checkpoint recognises its text."""
        sample = self.training[:: 1 + len(self.training) // 1000]
        return f"{len(self.training)} windows, {zlib.crc32(sample.tobytes()):08x}"

    def held_out_batches(self, size: int) -> Iterator[Tokens]:
        for batch in range(max(1, min(self._config.eval_batches, len(self.held_out) // size))):
            yield self.held_out[np.arange(batch * size, (batch + 1) * size) % len(self.held_out)]


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    # Unlike Generator, RandomState promises the same stream in every version of NumPy.
    return np.random.RandomState([seed, epoch]).permutation(count)
