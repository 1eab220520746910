"""Where this library keeps files, and how it writes them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    if text := os.environ.get("BRGEMM_CACHE_DIR", "").strip():
        return Path(text)
    # With no home folder, platformdirs raises, or in older releases leaves "~" as it is.
    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("brgemm")).is_absolute():
            return folder
    return Path(os.devnull)  # nothing can be read or written under it


def bundle_folder() -> Path | None:
    text = os.environ.get("BRGEMM_BUNDLE", "").strip()
    return Path(text) if text else None


def system_text(path: Path | str) -> str:
    """A file of /proc or /sys, stripped; or nothing, where this system has no such file."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    draft = path.parent / f".{os.urandom(8).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
