"""The options for images and video, under vLLM's names."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from convert.io.files import StrPath
from minimax_jax.config.declaring import Options, option
from minimax_jax.errors import InputError, check_choice, check_integer

_LIMITS = {"image": 200, "video": 20}


@dataclass(frozen=True, kw_only=True)
class MediaOptions(Options):
    title = "Images and video"
    allowed_media_domains: Sequence[str] = option((), "A host to fetch URLs from. May repeat.", "none", type=list[str])
    allowed_local_media_path: StrPath | None = option(None, "The folder that file: URLs may lie in.", "none")
    limit_mm_per_prompt: Mapping[str, int] | str | None = option(None, "The most of each kind.", json.dumps(_LIMITS))
    mm_processor_kwargs: Mapping[str, Any] | str | None = option(None, "JSON with max_long_side_pixel, fps and so on.")

    def __post_init__(self) -> None:
        if isinstance(domains := self.allowed_media_domains, str) or not isinstance(domains, Sequence):
            raise InputError(f'allowed_media_domains must be a list, such as ["example.com"], not {domains!r:.80}.')
        for domain in domains:
            if not isinstance(domain, str) or not re.fullmatch(r"[\w.:-]+", domain):
                raise InputError(
                    f"allowed_media_domains takes whole host names, with or without a port, not {domain!r}."
                )
        if (folder := self.allowed_local_media_path) is not None and not os.path.isdir(os.path.expanduser(folder)):
            raise InputError(f"allowed_local_media_path must be a folder, and {os.fspath(folder)!r} is not.")
        for kind, most in self.limits.items():
            check_choice("A key of limit_mm_per_prompt", kind, _LIMITS)
            check_integer(f"The limit_mm_per_prompt for {kind}", most, least=0)
        _ = self.processor_settings

    @property
    def limits(self) -> dict[str, int]:
        return _LIMITS | self._mapping("limit_mm_per_prompt")

    @property
    def processor_settings(self) -> dict[str, Any]:
        return self._mapping("mm_processor_kwargs")

    def _mapping(self, name: str) -> dict[str, Any]:
        given = getattr(self, name)
        try:
            return {**(json.loads(given) if isinstance(given, str) else given or {})}
        except (TypeError, ValueError):
            raise InputError(f"{name} must be a JSON object, not {given!r:.80}.") from None
