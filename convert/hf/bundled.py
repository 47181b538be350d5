"""M3.1's `dspark/` folder. It is a checkpoint of its own, which conversion and export carry along as it is."""

import hashlib
import logging
import shutil
from pathlib import Path

from convert.errors import CheckpointError
from convert.hf.files import CONFIG_FILE, read_config
from convert.hf.hub import Headers, local_folder, locate_subfolder
from convert.hf.shards import INDEX_FILE
from convert.io.files import StrPath
from convert.io.staging import sync

BUNDLED = "dspark"

logger = logging.getLogger(__name__)


def find_bundled(source: StrPath, folder: Path) -> Headers | None:
    """For a checkpoint that is to be copied, and was found at `folder`. The model itself does not need its draft."""
    if not read_config(folder).name_prefix:  # No family but M3 has one.
        return None
    try:
        return locate_subfolder(source, folder, BUNDLED)
    except CheckpointError as error:
        if local_folder(source, None) is None:
            raise
        logger.warning("Leaving out %s/, which is not whole. %s", BUNDLED, error)
        return None


def bundled_bytes(bundled: Headers | None) -> int:
    return sum(tensor.spec.nbytes for tensor in bundled.tensors.values()) if bundled else 0


def copy_bundled(bundled: Headers | None, destination: Path) -> dict[str, str]:
    """Copies it into a checkpoint's folder, and returns each file's checksum by its path there."""
    if bundled is None:
        return {}
    bundled.download()
    files = {tensor.path for tensor in bundled.tensors.values()}
    files |= {path for name in (CONFIG_FILE, INDEX_FILE) if (path := bundled.folder / name).exists()}
    checksums = {}
    for file in sorted(files):
        copy = destination / BUNDLED / file.relative_to(bundled.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        sync(shutil.copyfile(file, copy))
        with copy.open("rb") as contents:
            checksums[copy.relative_to(destination).as_posix()] = hashlib.file_digest(contents, "sha256").hexdigest()
    sync(destination / BUNDLED)
    return checksums
