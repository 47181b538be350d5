"""From a Hugging Face checkpoint to an Orbax one."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from convert.errors import CheckpointError
from convert.hf.bundled import bundled_bytes, copy_bundled, find_bundled
from convert.hf.hub import Headers, locate_headers
from convert.hf.repository import cache_folder
from convert.hf.weights import check_before_download
from convert.io.files import StrPath
from convert.io.space import format_size, free_bytes, require_space
from convert.io.staging import check_destination, resolve_destination, writing_to
from convert.io.workers import Progress, workers
from convert.orbax.journal import Journal, partial_folder, read_journal, resumable
from convert.orbax.metadata import orbax_files
from convert.orbax.plan import ArrayPlan, fingerprints, plan_arrays
from convert.orbax.reading import is_orbax
from convert.orbax.writing import finished_arrays, seal, write_arrays
from convert.quantizing.weights import Quantize, quantized_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ConversionPlan:
    """What a conversion would do."""

    destination: Path
    source_tensors: int
    arrays: int
    """Those of the result, in which a layer's experts are stacked."""
    total_bytes: int
    """Of the result's tensors."""
    finished_bytes: int
    """The part of `total_bytes` that an interrupted run has already written."""
    download_bytes: int
    needed_bytes: int
    """The disk space that the destination still needs."""
    free_bytes: int


def plan_conversion(
    source: StrPath, destination: StrPath, *, revision: str | None = None, quantize: Quantize | None = None
) -> ConversionPlan:
    """A dry run of `convert_checkpoint`. It makes the same checks, but writes nothing and downloads no weights."""
    destination = resolve_destination(destination)
    with writing_to(destination):
        return _plan(source, revision, destination, quantize)[0]


def convert_checkpoint(
    source: StrPath,
    destination: StrPath,
    *,
    revision: str | None = None,
    quantize: Quantize | None = None,
    progress: Progress | None = None,
) -> Path:
    """Converts a Hugging Face folder or Hub id into a self-contained Orbax checkpoint, and returns its path.

    The destination must not exist, and appears only when it is whole. After an interruption, the same call resumes.
    `quantize="fp8"` stores projections and experts as FP8 blocks, and `"int4"` the routed experts in 4 bits. `progress`
    is called on the calling thread with the bytes written so far and the total; its first call gives what an earlier
    run left finished.
    """
    destination = resolve_destination(destination)
    with writing_to(destination):
        plan, headers, bundled, planned = _plan(source, revision, destination, quantize)
        if plan.download_bytes:
            for each in filter(None, (headers, bundled)):
                each.download()
            plan, headers, bundled, planned = _plan(headers.folder, None, destination, quantize)
        with resumable(destination, planned.recipe) as (journal, listed):
            journal.begin(planned.recipe, finished_arrays(planned, journal.folder, listed))
            if journal.finished:
                sizes = map(format_size, (plan.finished_bytes, plan.total_bytes))
                logger.info("Resuming from %s, which has %s of %s", journal.folder, *sizes)
            _write(headers, bundled, planned, journal, progress or (lambda done, total: None))
    return destination


def _plan(
    source: StrPath, revision: str | None, destination: Path, quantize: Quantize | None
) -> tuple[ConversionPlan, Headers, Headers | None, ArrayPlan]:
    check_destination(destination)

    def check(origin: Path) -> None:
        if is_orbax(origin):
            raise CheckpointError(f"{origin} is already an Orbax checkpoint. Use it as it is, or copy the folder.")
        config = check_before_download(origin)
        if quantize is not None:
            quantized_config(config, quantize)

    headers = locate_headers(source, check, revision)
    planned, folder = plan_arrays(headers, quantize), partial_folder(destination)
    finished = finished_arrays(planned, folder, read_journal(folder, planned.recipe))
    bundled = find_bundled(source, headers.folder)
    needed = max(planned.disk_bytes() + bundled_bytes(bundled) - _bytes_under(folder), 0)
    absent = sum(each.download_bytes for each in (headers, bundled) if each)
    download = {"the download": (cache_folder(), absent)} if absent else {}
    require_space({"the result": (destination, needed), **download})
    plan = ConversionPlan(
        destination=destination,
        source_tensors=len(headers.tensors),
        arrays=len(planned.layouts),
        total_bytes=sum(layout.spec.nbytes for layout in planned.layouts.values()),
        finished_bytes=sum(planned.layouts[path].spec.nbytes for path in finished),
        download_bytes=absent,
        needed_bytes=needed,
        free_bytes=free_bytes(destination),
    )
    return plan, headers, bundled, planned


def _write(headers: Headers, bundled: Headers | None, planned: ArrayPlan, journal: Journal, progress: Progress) -> None:
    folder = journal.folder
    with workers() as pool:
        metadata = pool.submit(orbax_files, planned.layouts, folder)
        write_arrays(planned, journal, pool, progress)
        # These come after the arrays, so that Orbax itself cannot take an unfinished folder for a checkpoint.
        files = {**planned.files, **metadata.result()}
    if fingerprints(headers) != planned.recipe.shards:
        raise CheckpointError(f"{headers.folder} changed during the conversion. Delete {folder} and start again.")
    seal(folder, planned.layouts, journal.finished | copy_bundled(bundled, folder), files)


def _bytes_under(folder: Path) -> int:
    """Files may vanish meanwhile, if another run is at work."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(Path(parent, name)).st_size
    return total
