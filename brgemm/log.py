"""One line per plan and per compile, through `logging`."""

import logging
import os

_logger = logging.getLogger("brgemm")


def info(message: str, *arguments: object) -> None:
    if os.environ.get("BRGEMM_VERBOSE", "").strip() not in ("", "0"):
        _logger.setLevel(logging.INFO)
        if not _logger.hasHandlers():
            _logger.addHandler(logging.StreamHandler())
    _logger.info(f"brgemm: {message}", *arguments)
