"""Text to token ids and back, by the checkpoint's own tokenizer files."""

import codecs
import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from convert import CheckpointError
from convert.hf.files import COMPANION_FILES
from minimax_jax.errors import InputError


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.backend = pretrained.backend_tokenizer
        # A tokenizer file may ask for both, and either would silently change a prompt.
        self.backend.no_truncation()
        self.backend.no_padding()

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

    def special_ids(self, but: Sequence[str] = ()) -> set[int]:
        """The special tokens, apart from those that are part of one of these texts."""
        return {id for id, token in self.special_tokens.items() if not any(token in text for text in but)}

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return () if self.pretrained.eos_token_id is None else (self.pretrained.eos_token_id,)

    def encode(self, text: str) -> list[int]:
        """The ids of the text and nothing else: chat templates write their own opening tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode at character {error.start}. Give it as UTF-8.") from None
        # Unlike `encode`, this lets other threads run, so a long prompt does not hold up a server's engine.
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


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
