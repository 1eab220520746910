"""What Python tells the tile driver: the order of its operands, and the record of a job."""

from typing import Annotated, Generic, NamedTuple, TypeVar

from brgemm.isa.ir import Value
from brgemm.isa.records import Struct, Word, Words
from brgemm.isa.targets import MAX_ROWS
from brgemm.kernels.micro.epilogue import FinishSettings
from brgemm.runtime.operands import ArrayHeader

T = TypeVar("T")
RATE_BITS = 8  # fractional bits in a prefetching rate


class Operands(NamedTuple, Generic[T]):
    """Those that change from call to call come first, since a shortcut is given only those."""

    out: T
    src: T
    mul: T
    add: T
    src_zero: T
    wei: T
    bias: T
    scale: T
    wei_zero: T
    wei_sums: T


class StripKernels(Struct):
    """For one kind of strip: of whole tiles, or the narrower last one."""

    by_height: Annotated[Words, MAX_ROWS + 1]  # each micro-kernel's address
    ldb: Word
    format_block_bytes: Word  # from one block of the weights' format to the next, along IC


class Parameters(Struct):
    """Strides are in bytes, and a routine that is not used has the address 0. The pieces follow."""

    stacked: Word  # the output's axes before its last two are a stack of products, not further rows
    k: Word
    depth: Word  # k, padded to whole blocks of the weights' format
    tallest: Word  # rows in a group
    fills: Word  # see `Groups`
    block_groups: Word  # the most in a block of rows
    block_columns: Word
    outer_steps: Word
    inner_steps: Word
    tile_columns: Word
    strip_columns: Word
    across: Word  # the kernel runs across a strip, for one group at a time

    whole: StripKernels
    tail: StripKernels

    src_stride: Word
    src_size: Word  # of an element
    # Unless they are packed, kernels read src's own rows, or those that were rounded into the shared scratch.
    rounded: Word
    a_stride: Word
    a_bits: Word  # for each step of a row that a kernel reads, packed or not
    centre: Word  # of the weights' levels, which rounding needs
    scales_rows: Word  # the epilogue multiplies each rounded row by the float at its end
    operand_size: Word
    run: Word  # elements of a packed row that lie together: a power of two
    pack_src: Word
    packed_src: Word  # its offset in the thread's scratch
    gather_src: Word
    gather_steps: Word  # packed at a time: whole runs
    gathered: Word  # their offset in the thread's scratch

    column_bytes: Word  # of weights, from one output channel to the next
    panel_bytes: Word
    format_shift: Word  # log2 of the steps in a block of the weights' format
    pack_weights: Word
    staged: Word  # their offset in the thread's scratch
    staged_ldb: Word
    staged_column_bytes: Word  # over all of IC
    keep_staged: Word  # staged weights serve every block of rows
    prefetch_distance: Word  # from a strip's own weights
    prefetch_rate: Word  # bytes for each row and step, with RATE_BITS fractional bits

    sums: Word  # their offset in the thread's scratch
    block_sums_bytes: Word  # for each column, if sums wait between outer K blocks; else 0
    zeros: Word  # the offset, from this record, of a strip's worth of zeros
    out_stride: Word
    out_size: Word
    finish: Word
    chunk_groups: Word  # in a kernel call that the epilogue follows, or that runs across
    shared_bias: Word  # the bias is in the shared scratch
    late_bias: Word  # the epilogue adds the bias, after the scale
    mul_stride: Word
    mul_size: Word
    add_stride: Word
    add_size: Word
    settings: FinishSettings


class Piece(Struct):
    """Part of the output. Its rows are one of `row_parts` nearly equal parts."""

    product: Word
    products: Word
    row_part: Word
    row_parts: Word
    column: Word
    columns: Word


def output_rows(out: ArrayHeader, job: Parameters) -> Value:
    """Of one product."""
    f = out.address.f
    rows = f.variable(1)
    with f.loop(f.where(job.stacked.ne(0), 2, out.ndim), counter=f.variable(1)) as axis:
        rows.set(rows * out.sizes[axis])
    return rows.get()
