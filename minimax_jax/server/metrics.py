"""The figures of `/metrics`, and of the log's periodic line."""

import collections
import copy
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from minimax_jax.engine.balancer import Balancer
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Sequence
from minimax_jax.outputs import SpecDecodingStats

_SECONDS = tuple(round(0.01 * 2**power, 2) for power in range(18))
LOG_SECONDS = 10
_GAUGES: list[tuple[str, str, Callable[[Scheduler], int]]] = [
    ("sequences_running", "Sequences that have a slot.", lambda each: len(each.running)),
    ("preemptions", "Times that a sequence has had to give up its pages.", lambda each: each.preemptions),
    ("pages", "KV pages in all.", lambda each: len(each.allocator.pages.places)),
    ("pages_used", "KV pages that sequences hold.", lambda each: each.allocator.pages.used),
    ("pages_cached", "KV pages that only the prefix cache holds.", lambda each: len(each.allocator.pages.idle)),
    ("slots_used", "Slots that sequences hold.", lambda each: each.allocator.slots.used),
    ("snapshots_used", "Snapshots that sequences hold.", lambda each: each.allocator.snapshots.used),
    (
        "snapshots_cached",
        "Snapshots that only the prefix cache holds.",
        lambda each: len(each.allocator.snapshots.idle),
    ),
]
"""Each is summed over the groups."""

logger = logging.getLogger(__name__)


class Metrics:
    def __init__(self, logs: bool) -> None:
        self._logs, self._since, self._recent = logs, time.monotonic(), collections.Counter[str]()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self._make(Counter, "responses", "Responses on the routes that take a body.", ["status"])
        self._ended = self._make(Counter, "sequences", "Sequences that have ended, by why.", ["reason"])
        self._prompt = self._make(Counter, "prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = self._make(Counter, "cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._generated = self._make(Counter, "generated_tokens", "Tokens generated.")
        self._compiled = self._make(Counter, "compilations", "Programs compiled since the engine was warm.")
        self._first = self._make(Histogram, "first_token_seconds", "Time to the first token.", buckets=_SECONDS)
        self._whole = self._make(Histogram, "sequence_seconds", "Time to the last token.", buckets=_SECONDS)

    def watch(self, balancer: Balancer, drafts: SpecDecodingStats | None) -> None:
        """Start reporting on a warm engine."""
        self._drafts, self._logged_drafts = drafts, copy.deepcopy(drafts)
        if drafts:
            self.registry.register(_Acceptance(drafts))
        self._balancer = balancer
        self._make(Gauge, "sequences_waiting", "Sequences in the queue.").set_function(lambda: balancer.waiting)
        for name, meaning, read in _GAUGES:
            self._make(Gauge, name, meaning).set_function(functools.partial(self._total, read))
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)

    def count_tokens(self, sequence: Sequence, before: int, now: int) -> None:
        """Its reply has grown from one length to the other."""
        self._generated.inc(now - before)
        self._recent["generated"] += now - before
        if now and not before:
            self._prompt.inc(sequence.prompt_length)
            self._cached.inc(sequence.cached_tokens)
            self._recent.update(prompt=sequence.prompt_length, cached=sequence.cached_tokens or 0)
            self._first.observe(sequence.first_token_time - sequence.arrival_time)

    def count_end(self, sequence: Sequence) -> None:
        self._ended.labels("error" if sequence.failure else sequence.finish_reason or "abandoned").inc()
        if sequence.finish_reason:
            self._whole.observe(sequence.last_token_time - sequence.arrival_time)

    def log_if_due(self) -> None:
        """An idle server says nothing. A prompt counts once it has given its first token."""
        if (seconds := time.monotonic() - self._since) < LOG_SECONDS:
            return
        recent, balancer = self._recent, self._balancer
        pools = [each.allocator.pages for each in balancer.schedulers]
        if self._logs and (recent or balancer.running):
            logger.info(
                "%.0f prompt and %.0f generated tokens a second; %d running, %d waiting; KV cache %.0f%% used; "
                "%.0f%% of prompt tokens were cached%s",
                (recent["prompt"] - recent["cached"]) / seconds,
                recent["generated"] / seconds,
                balancer.running,
                balancer.waiting,
                100 * sum(pages.used / len(pages.places) for pages in pools) / len(pools),
                100 * recent["cached"] / max(recent["prompt"], 1),
                f"; {self._drafts.since(self._logged_drafts)}" if self._drafts and self._logged_drafts else "",
            )
        self._since, self._logged_drafts = self._since + seconds, copy.deepcopy(self._drafts)
        recent.clear()

    def _total(self, read: Callable[[Scheduler], int]) -> int:
        return sum(map(read, self._balancer.schedulers))

    def _count_compilation(self, event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration"):
            self._compiled.inc()

    def _make(self, kind: type, name: str, meaning: str, *labels: Any, **options: Any) -> Any:
        return kind(name, meaning, *labels, namespace="minimax_jax", registry=self.registry, **options)


class _Acceptance(Collector):
    """vLLM's four counters."""

    def __init__(self, stats: SpecDecodingStats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[CounterMetricFamily]:
        prefix, stats = "minimax_jax_spec_decode_num_", self._stats
        yield CounterMetricFamily(f"{prefix}drafts", "Drafts verified.", stats.num_drafts)
        yield CounterMetricFamily(f"{prefix}draft_tokens", "Tokens in those.", stats.num_draft_tokens)
        yield CounterMetricFamily(f"{prefix}accepted_tokens", "Drafted tokens accepted.", stats.num_accepted_tokens)
        by_place = CounterMetricFamily(
            f"{prefix}accepted_tokens_per_pos", "By place in the draft.", labels=["position"]
        )
        for place, count in enumerate(stats.num_accepted_tokens_per_pos):
            by_place.add_metric([str(place)], count)
        yield by_place
