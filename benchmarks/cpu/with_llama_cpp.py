"""llama.cpp through its C interface, on every core that this process may use. It needs llama-cpp-python."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from jaxtyping import Float32, Int
from llama_cpp._logger import set_verbose

from benchmarks.cpu.runner import Peer, Prompts
from benchmarks.cpu.shapes import Shape

ROOM = 1024
"""The tokens that each sequence may decode."""


@dataclass
class _State:
    context: Any
    tokens: list[int]
    position: int


class Runner(Peer):
    def __init__(self, shape: Shape, folder: Path, flash_attention: bool) -> None:
        super().__init__()
        set_verbose(False)
        llama_cpp.llama_backend_init()
        self.vocab_size, self.flash_attention = shape.config.vocab_size, flash_attention
        self.sparse = shape.config.sparse is not None
        path = folder.with_suffix(".gguf")
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp {llama_cpp.__version__} cannot load {path.name}")
        self.contexts: dict[tuple[int, ...], Any] = {}

    def start(self, prompts: Prompts) -> _State:
        if prompts.shape not in self.contexts:
            self.contexts[prompts.shape] = self._context(*prompts.shape)
        state = _State(self.contexts[prompts.shape], [], 0)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(state.context), False)
        # One at a time, since only a single prompt's prefill is timed.
        for row, prompt in enumerate(prompts.tolist()):
            state.tokens += self._feed(state, {row: prompt})
        state.position = prompts.shape[1]
        return state

    def step(self, state: _State) -> None:
        state.tokens = self._feed(state, {row: [token] for row, token in enumerate(state.tokens)})
        state.position += 1

    def last_logits(self, prompt: Int[np.ndarray, " length"]) -> Float32[np.ndarray, " vocab"]:
        return self._logits(self.start(prompt[None]), len(prompt) - 1).copy()

    def _context(self, batch: int, length: int) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = batch * (length + ROOM), max(batch * length, 64), batch
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        params.flash_attn_type = int(self.flash_attention)
        # It aborts on M3's sparse graph for 16 sequences. With one cache it attends densely, which is the same while
        # the contexts are within the block budget, as these are.
        params.kv_unified = self.sparse and batch > 1
        return llama_cpp.llama_init_from_model(self.model, params)

    def _feed(self, state: _State, rows: dict[int, list[int]]) -> list[int]:
        """The token that follows each sequence's, which must be equally many."""
        places = [(row, offset, token) for row, tokens in rows.items() for offset, token in enumerate(tokens)]
        batch, length = llama_cpp.llama_batch_init(len(places), 0, 1), len(places) // len(rows)
        batch.n_tokens = len(places)
        for place, (row, offset, token) in enumerate(places):
            batch.token[place], batch.pos[place] = token, state.position + offset
            batch.n_seq_id[place], batch.seq_id[place][0], batch.logits[place] = 1, row, offset == length - 1
        if status := llama_cpp.llama_decode(state.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_batch_free(batch)
        return [int(self._logits(state, place).argmax()) for place in range(length - 1, len(places), length)]

    def _logits(self, state: _State, place: int) -> Float32[np.ndarray, " vocab"]:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(state.context, place), (self.vocab_size,))
