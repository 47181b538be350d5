"""Keeping a second run out of a folder.

`filelock` would need as many lines round it. Where a file system has no locks, it raises or falls back to a lock file
that a kill leaves stale. Nor can it tell that the last holder has renamed the folder, as a finished conversion does.
"""

import errno
import logging
import os
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)


def lock(file: BinaryIO) -> bool:
    """Whether this process got the lock. The system releases it however the process ends, so it is never stale."""
    import fcntl  # Windows has none, and needs none to read checkpoints.

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have moved or removed the file since it was opened here.
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        logger.warning("%s cannot be locked (%s). Start no second run there.", Path(file.name).parent, error.strerror)
        return True
