"""Text to token ids and back, by the checkpoint's own tokenizer files."""

import codecs
import functools
import itertools
import logging
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from convert import CheckpointError
from convert.hf.files import COMPANION_FILES
from minimax_jax.errors import ContextLengthError, InputError

PLACEHOLDERS = {"image": "]<]image[>[", "video": "]<]video[>["}
IMAGE_START, IMAGE_END = "]<]start of image[>[", "]<]end of image[>["
VISION_TOKENS = (*PLACEHOLDERS.values(), IMAGE_START, IMAGE_END)
"""M3's. Only a prompt has them."""

_SLICE = 2**16
_TOKENS_A_CUT = 32
"""The most that cutting a text in two is taken to add."""


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.backend = pretrained.backend_tokenizer
        # A tokenizer file may ask for both, and either would silently change a prompt.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special_ids = functools.cache(self._special_ids)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """The tokenizer in a checkpoint's folder, if it has one."""
        whole = (folder / "tokenizer.json").is_file()
        if not whole and not (folder / "vocab.json").is_file():
            return None
        transformers = _import_transformers()

        # Naming the class takes the files as they are, and leaves no way for a checkpoint's own code to run.
        kind = transformers.PreTrainedTokenizerFast if whole else transformers.GPT2Tokenizer
        try:
            with tempfile.TemporaryDirectory() as clean:
                # transformers fails on a byte-order mark in JSON, and puts one in a template into every prompt.
                for file in filter(Path.exists, (folder / name for name in COMPANION_FILES)):
                    Path(clean, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
                return cls(kind.from_pretrained(clean, local_files_only=True, trust_remote_code=False))
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise CheckpointError(
                f"The tokenizer in {folder} cannot be read ({error}). Fetch its files again."
            ) from error

    @classmethod
    def of_bytes(cls) -> Self:
        """One token for each byte, and a plain chat template, for a model that has no tokenizer of its own."""
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Backend(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
        return cls(_import_transformers().PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template))

    @functools.cached_property
    def ids(self) -> set[int]:
        return set(self.backend.get_vocab().values())

    @property
    def added_ids(self) -> set[int]:
        return set(self.backend.get_added_tokens_decoder())

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        return {id: token.content for id, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def _special_ids(self, but: tuple[str, ...] = ()) -> set[int]:
        """The special tokens, apart from those that are part of one of these texts."""
        return {id for id, token in self.special_tokens.items() if not any(token in text for text in but)}

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return () if self.pretrained.eos_token_id is None else (self.pretrained.eos_token_id,)

    def encode(self, text: str) -> list[int]:
        """The ids of the text and nothing else: chat templates write their own opening tokens."""
        return _encode(self.backend, text)

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], list[int]]:
        """`encode`, with these added tokens spelled otherwise. Their usual spellings are then text like any other."""
        from tokenizers import AddedToken
        from tokenizers import Tokenizer as Backend

        twin, added = Backend(self.backend.model), self.backend.get_added_tokens_decoder()
        twin.normalizer, twin.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        # New tokens are numbered from the vocabulary's size, which is an id in use if the vocabulary has gaps.
        twin.add_tokens([secrets.token_hex() for _ in range(twin.get_vocab_size(), max(self.ids) + 1)])
        names = {id: spellings.get(token.content, token.content) for id, token in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        twin.add_tokens([AddedToken(names[id], **{f: getattr(added[id], f) for f in flags}) for id in added])
        own = {twin.token_to_id(name): id for id, name in names.items()}
        return lambda text: [own.get(id, id) for id in _encode(twin, text)]

    def check_size(self, name: str, text: str, most: int) -> None:
        """Refuse a text that surely has more than `most` tokens, before it is encoded whole.

        Encoding takes over 100 bytes for each of the text's, so a long one is counted a slice at a time.
        """
        if len(text) > max(_SLICE, 4 * most):
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            counts = itertools.accumulate(len(self.encode(each)) - _TOKENS_A_CUT for each in slices)
            if any(count > most for count in counts):
                raise ContextLengthError(f"{name} has more than the {most} tokens that fit. Shorten or split it.")

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def _encode(backend: Any, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = text[max(error.start - 20, 0) : error.end]
        raise InputError(f"The prompt is not valid Unicode at the end of {where!r:.80}. Give it as UTF-8.") from None
    # Unlike `encode`, this lets other threads run, so a long prompt does not hold up a server's engine.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _import_transformers() -> Any:
    """Late, because it is slow, and without its notice that torch is missing, because nothing here needs torch."""

    def relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(relevant)
    return transformers
