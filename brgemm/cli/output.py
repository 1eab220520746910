"""What commands share in printing, showing progress and writing files."""

import os
from pathlib import Path
from typing import Any

from brgemm.errors import InvalidArgumentError


def table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:9}{text}" for name, text in lines.items())


def say(**lines: str) -> None:
    print(table(lines))


def progress(title: str, **settings: Any) -> Any:
    """A bar on stderr, which shows only on a terminal and leaves nothing behind."""
    from tqdm import tqdm  # slow to import on a board, and most commands do without

    return tqdm(desc=title, leave=False, disable=None, **settings)


def require_writable(path: Path) -> None:
    """Refuse before the work, not after it. Files are replaced by renaming, which would destroy a device."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not a regular file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InvalidArgumentError(f"cannot write {path}: {path.parent} is not a writable folder")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot make the folder {path}: {error.strerror}") from error
