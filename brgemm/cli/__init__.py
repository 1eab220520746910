"""The command line. Each command's module declares its options and runs it; this one reports failures."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import brgemm
from brgemm.cli import bench, check, export, info, precompile, run, show, tune
from brgemm.errors import BrgemmError, InvalidArgumentError

FAILURE, MISTAKE = 1, 2
COMMANDS = {
    "check": (check.declare, check.check),
    "info": (info.declare, info.info),
    "explain": (show.declare, show.explain),
    "ir": (show.declare, show.ir),
    "asm": (show.declare, show.asm),
    "run": (run.declare, run.run),
    "bench": (bench.declare, bench.bench),
    "tune": (tune.declare, tune.tune),
    "precompile": (precompile.declare, precompile.precompile),
    "export": (export.declare, export.export),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgumentError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="brgemm", description=brgemm.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"brgemm {brgemm.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)
    for name, (declare, command) in COMMANDS.items():
        options = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        options.set_defaults(command=command)
        declare(options)
    return parser


def _complain(kind: str, message: object) -> None:
    print(f"brgemm: {kind}:", *str(message).split(), file=sys.stderr)


def _dispatch(argv: Sequence[str] | None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            args = _parser().parse_args(argv)
            args.command(args)
    finally:
        _flush()


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # Or the interpreter would try again on its way out, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        _dispatch(argv)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return 128 + signal.SIGINT
    except (BrgemmError, OSError, MemoryError) as error:
        _complain("error", str(error) or "out of memory")
        return MISTAKE if isinstance(error, InvalidArgumentError) else FAILURE
    return 0
