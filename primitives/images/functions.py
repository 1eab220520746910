"""`max_pool`, `average_pool`, `adaptive_pool`, `resize` and `pad`, which follow PyTorch's rules."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

from brgemm import arrays
from brgemm.arrays import ArrayLike
from brgemm.errors import InvalidArgumentError, choice, flag, integer, invalid, real
from brgemm.primitives.common.options import Options
from brgemm.primitives.images.operation import Resample
from brgemm.primitives.images.windows import MOST_POSITIONS, Interpolate, Pad, Parts, Pool, Rule
from brgemm.runtime.shortcuts import ShortcutsBySettings

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]

_shortcuts = ShortcutsBySettings()


class Keywords(TypedDict, total=False):
    """The keyword arguments that all five take."""

    out: ArrayLike | None
    threads: int | None
    target: str | None
    impl: str | None


def max_pool(
    src: ArrayLike,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """The largest value of each window, or NaN if it holds one.

    Args:
        src: (images, channels, [height,] width), of a float type, int8 or uint8. An array of any layout, a
            CPU tensor or a list. If a setting has an entry for each spatial axis, leading axes may be absent.
        kernel, stride, dilation: One integer, or one for each spatial axis. stride defaults to kernel.
        padding: Given in the same way, for both ends. An axis may have a pair: (before, after).
        ceil_mode: A last window may overhang the end, if it starts inside src.
        keywords: `out` takes the result, and may overlap src. `threads`, `target` and `impl` are as for
            `attention`.

    Returns:
        `out` if it is given, a tensor if src is one, and otherwise an ndarray. It has src's type, and its
        channels are last in memory if src's are.
    """
    return _run(src, keywords, "max", _pool, (kernel, stride, padding, dilation), (ceil_mode, False))


def average_pool(
    src: ArrayLike,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """The mean of each window.

    Args:
        src, kernel, stride, padding, ceil_mode, keywords: As for `max_pool`, and so is the result.
        count_include_pad: The padding counts as zeros. Otherwise it is left out of the mean.
    """
    return _run(src, keywords, "sum", _pool, (kernel, stride, padding, 1), (ceil_mode, count_include_pad))


def adaptive_pool(
    src: ArrayLike, size: PerAxis = 1, mode: str = "average", **keywords: Unpack[Keywords]
) -> Any:
    """Pooling with windows that give a result of a chosen size. By default it is global pooling.

    Args:
        src, keywords: As for `max_pool`, and so is the result.
        size: Of the result: one integer, or one for each spatial axis.
        mode: "average" or "max".
    """
    reduction = "max" if choice("mode", mode, ("average", "max")) == "max" else "sum"
    return _run(src, keywords, reduction, _parts, (size,), ())


def resize(
    src: ArrayLike,
    size: PerAxis | None = None,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    *,
    align_corners: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """PyTorch's `interpolate`, without antialiasing.

    Args:
        src, keywords: As for `max_pool`, and so is the result.
        size, scale: Give one: the result's size, or its ratio to src's. One number, or one for each axis.
        mode: "nearest", "nearest-exact", or "linear", which on two axes is bilinear.
        align_corners: For "linear": the centres of the corner pixels meet, and not their edges.
    """
    mode = choice("mode", mode, Interpolate.MODES)
    reduction = "sum" if mode == "linear" else "max"
    return _run(src, keywords, reduction, _interpolate, (size, scale), (mode, align_corners))


def pad(
    src: ArrayLike, padding: Padding, mode: str = "constant", value: float = 0, **keywords: Unpack[Keywords]
) -> Any:
    """src with a border round its pixels.

    Args:
        src, padding, keywords: As for `max_pool`, and so is the result. Negative padding crops.
        mode: "constant", "edge", "reflect" or "wrap", as for `numpy.pad`.
        value: Of a constant border.
    """
    fill = value if isinstance(value, float) else real("value", value)  # NaN is a value too
    return _run(src, keywords, "max", _pad, (padding,), (mode,), fill=fill)


def _run(
    src: Any,
    keywords: Any,
    reduction: str,
    rule: Callable[..., Rule],
    per_axis: tuple[Any, ...],
    shared: tuple[Any, ...],
    **numbers: Any,
) -> Any:
    """`rule` checks one axis's part of the `per_axis` settings, and then the `shared` ones."""
    given = keywords.pop("out", None), src
    listed = [x.tolist() if hasattr(x, "tolist") else x for x in per_axis]
    settings = rule, reduction, repr((listed, shared, numbers, keywords))  # as text, 1 is not 1.0 or True
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    counts = {len(x) for x in listed if isinstance(x, list | tuple)}
    counts = counts or {(src if hasattr(src, "ndim") else arrays.view("src", src)).ndim - 2}
    if counts not in ({1}, {2}):
        raise InvalidArgumentError(
            "src must be (images, channels, [height,] width), or else settings must have an entry for each "
            "of its 1 or 2 spatial axes"
        )
    columns = [x if isinstance(x, list | tuple) else [x] * min(counts) for x in listed]
    rules = tuple(rule(*entries, *shared) for entries in zip(*columns, strict=True))
    operation = Resample(_options(**keywords), rules, reduction, **numbers)
    return operation.run(given, _shortcuts.of(settings))


def _options(*, threads: object = None, target: object = None, impl: object = None) -> Options:
    return Options.check(target=target, threads=threads, impl=impl)


def _size(name: str, value: object) -> int:
    return integer(name, value, 1, MOST_POSITIONS)


def _ends(padding: Any, least: int) -> tuple[int, int]:
    pair = padding if isinstance(padding, list | tuple) and len(padding) == 2 else (padding, padding)
    before, after = (integer("padding", end, least, MOST_POSITIONS) for end in pair)
    return before, after


def _pool(kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, counts_padding: Any) -> Rule:
    return Pool(
        kernel=_size("kernel", kernel),
        stride=_size("stride", kernel if stride is None else stride),
        padding=_ends(padding, least=0),
        dilation=_size("dilation", dilation),
        ceil_mode=flag("ceil_mode", ceil_mode),
        counts_padding=flag("count_include_pad", counts_padding),
    )


def _parts(size: Any) -> Rule:
    return Parts(_size("size", size))


def _interpolate(size: Any, scale: Any, mode: str, align_corners: Any) -> Rule:
    if (size is None) == (scale is None):
        raise InvalidArgumentError("resize takes either size or scale")
    if flag("align_corners", align_corners) and mode != "linear":
        raise invalid("align_corners", align_corners, 'is only for mode="linear"')
    if size is not None:
        return Interpolate(_size("size", size), None, mode, bool(align_corners))
    if not 0 < real("scale", scale) <= MOST_POSITIONS:
        raise invalid("scale", scale, f"must be above 0, and at most {MOST_POSITIONS}")
    return Interpolate(None, float(scale), mode, bool(align_corners))


def _pad(padding: Any, mode: Any) -> Rule:
    return Pad(_ends(padding, least=-MOST_POSITIONS), choice("mode", mode, Pad.MODES))
