"""Arithmetic on shapes and strides, with no array. Strides are in bytes."""

from typing import TypeAlias

Sizes: TypeAlias = tuple[int, ...]


def dense(shape: Sizes, itemsize: int, order: Sizes | None = None) -> Sizes:
    """The strides of an array with no gaps. `order` lists its axes, the slowest first; by default as in C."""
    strides = [0] * len(shape)
    step = itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def order_of(strides: Sizes) -> Sizes:
    """The axes, the slowest first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def reshaped(shape: Sizes, strides: Sizes, new_shape: Sizes, itemsize: int) -> Sizes | None:
    """The strides of the same elements in another shape, or None if that needs a copy."""
    if shape == new_shape:
        return strides
    if 0 in shape:
        return dense(new_shape, itemsize)
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    new_strides = []
    left, step = 1, itemsize  # elements of the run that no new axis has taken yet, and their stride
    for new_size in reversed(new_shape):
        while left % new_size:
            size, stride = axes.pop()
            if left == 1:
                step = stride
            elif stride != step * left:
                return None
            left *= size
        new_strides.append(step)
        left //= new_size
        step *= new_size
    return tuple(reversed(new_strides))


def overlap(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    """Whether two elements may share memory."""
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def broadcasts(shape: Sizes, whole: Sizes) -> bool:
    """Whether an array of this shape broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)
