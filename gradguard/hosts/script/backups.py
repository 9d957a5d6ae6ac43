"""Give an earlier run its logs back. A script opens them anew before it trains, so a preflight has to let it."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 256 << 20


class Backups:
    def __init__(self) -> None:
        self._began, self._files = time.time(), dict[Path, tuple[bytes, os.stat_result]]()
        self._owner = os.getpid()

    def keep(self, name: str) -> bool:
        """False if the file cannot be kept."""
        path = Path(name).resolve()
        with suppress(OSError):
            if path.stat().st_size + sum(len(kept) for kept, _ in self._files.values()) <= MOST_BYTES:
                contents, status = path.read_bytes(), path.stat()
                if status.st_mtime < self._began:  # otherwise another rank has opened it, and keeps it
                    self._files.setdefault(path, (contents, status))
                return True
        return False

    def restore(self) -> None:
        """As new files, since the script's own may still be open."""
        while self._files and os.getpid() == self._owner:
            path, (contents, status) = self._files.popitem()
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(contents)
            os.chmod(file.name, status.st_mode)
            os.utime(file.name, ns=(status.st_atime_ns, status.st_mtime_ns))
            shutil.move(file.name, path)
