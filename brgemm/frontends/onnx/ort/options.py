"""The arguments of ONNX Runtime's `InferenceSession`: which can be honoured, and how cuts inherit them."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError, invalid
from brgemm.frontends.onnx.reading import stock

CPU = "CPUExecutionProvider"
IDLE_PROVIDERS = ("AzureExecutionProvider",)  # every wheel lists it, and it runs no ordinary node
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SPINNING = "session.intra_op.allow_spinning"
# These write a file about one session, and here there may be many, or none.
REFUSED = ("enable_profiling", "optimized_model_filepath")


def check_providers(providers: Any, provider_options: Any) -> None:
    """A list of preferences is honoured if ONNX Runtime too would come down to the CPU."""
    if not isinstance(providers, list | tuple | None):
        raise invalid("providers", providers, f"must be a list, such as [{CPU!r}]")
    entries: list[tuple[Any, ...]] = [
        x if isinstance(x, tuple) and len(x) == 2 else (x, {}) for x in providers or ()
    ]
    if provider_options:
        if not isinstance(provider_options, list | tuple) or len(provider_options) != len(entries):
            raise invalid("provider_options", provider_options, "must have a dict for each provider")
        entries = [(name, settings) for (name, _), settings in zip(entries, provider_options, strict=True)]
    names = [name for name, _ in entries]
    for name, settings in entries:
        if not isinstance(name, str):
            raise invalid("a provider", name, "must be a name, or a name and its options")
        if name == CPU and settings:
            raise UnsupportedError(f"provider_options are not supported, and {CPU} was given {settings}")
        if name == CPU or name in IDLE_PROVIDERS:
            continue
        if CPU not in names or name in _available_providers():
            raise UnsupportedError(f"providers has {name}: OnnxSession runs only on {CPU}")
        warnings.warn(f"{name} is not available, so the model runs on {CPU}", stacklevel=3)


def _available_providers() -> list[str]:
    try:
        return list(stock.module().get_available_providers())
    except UnsupportedError:
        return [CPU]


def check(options: Any) -> None:
    if options is not None and not stock.is_a(options, "SessionOptions"):
        raise invalid("sess_options", options, "must be an onnxruntime.SessionOptions")
    for name in REFUSED:
        if getattr(options, name, None):
            raise UnsupportedError(f"sess_options.{name} is not supported, since the model runs in cuts")


def entry(options: Any, key: str) -> str:
    """One of the options' configuration entries. Empty if it is not set."""
    try:
        return str(options.get_session_config_entry(key)) if options else ""
    except RuntimeError:
        return ""


def set_default(options: Any, key: str, value: str | bytes) -> None:
    if not entry(options, key):
        options.add_session_config_entry(key, value)


def copy(options: Any, threads: int) -> Any:
    """Options to change freely. They can be neither copied nor listed, but a session hands out copies."""
    if options is None:
        result = stock.quiet_options()
    else:
        result = stock.unstarted_session(stock.trivial_model(), options).session_options
    result.intra_op_num_threads = threads
    return result


def replaced_initializer(options: Any, names: Iterable[str]) -> str | None:
    """One of these that the options give another value. The only sign is that it cannot be given twice."""
    if options is None:
        return None
    trial = copy(options, threads=1)
    value = stock.module().OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    for name in names:
        try:
            trial.add_initializer(name, value)
            trial.add_external_initializers([name], [value])
        except RuntimeError:
            return name
    return None
