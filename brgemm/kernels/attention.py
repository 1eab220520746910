"""The driver of attention.

    for each piece: some queries, of heads that share their keys and values
      for each block of queries                 its rows, and their sums of values, wait in scratch
        for each block of keys                  staged by the first chunk, and kept for the others
          for each chunk of the queries         a checkpoint
            scores = queries @ keys.T, the running softmax, and then sums += weights @ values

A row is one query of one head, and a query's heads lie together. Sizes and strides are read from the
operands, so one job serves a growing cache. A row's bits depend on the blocks of keys alone, which threads do
not change.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.softmax import RowState, SoftmaxArguments, scale_row
from brgemm.kernels.stage import FLOAT, StageArguments, fill
from brgemm.kernels.strips import Matrix, Strip, StripTiles
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share

T = TypeVar("T")
HEADS, POSITIONS, FEATURES = -3, -2, -1  # axes. A mask has the queries and the keys for its last two


class Operands(NamedTuple, Generic[T]):
    out: T
    q: T
    k: T
    v: T
    mask: T


class Scratch(Struct):
    """The offset of each part of a thread's scratch."""

    queries: Word
    sums: Word
    states: Word
    scores: Word
    mask: Word
    keys: Word
    values: Word


class Parameters(Struct):
    """Zeros follow, as many as a row of scores has."""

    scale: Float
    causal: Word
    zero_mask: Word  # there is no mask, but the softmax needs one for this scale
    group: Word  # heads that share their keys and values
    piece_heads: Word  # the most of those in a piece
    query_parts: Word  # pieces that the queries are cut into
    block_queries: Word
    chunk_queries: Word
    block_keys: Word  # the most. A multiple of the tiles' width
    inner_steps: Word  # of a panel that stays in L1
    run: Word  # steps that a tile takes in one iteration

    ld_queries: Word  # in scratch, in bytes
    ld_scores: Word
    ld_sums: Word
    scratch: Scratch

    tiles: StripTiles
    stage_q: Word  # addresses
    stage_k: Word
    stage_v: Word
    stage_mask: Word
    softmax: Word
    finish: Word
    settings: FinishSettings


@dataclass(frozen=True)
class AttentionDriver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa).emit()
        return share.f


@dataclass(frozen=True)
class _Chunk:
    at: Operands[Value]  # the piece's first head
    heads: Value
    query: Value
    queries: Value
    rows: Value
    key: Value
    keys: Value  # of the block, that any of the rows may see
    waiting_row: Value  # where the rows are in scratch
    stages: Value  # this is the first chunk to meet the block of keys ...
    keeps: Value  # ... and 1 if there are others, else 0


class _Loops:
    def __init__(self, share: Share, isa: Isa) -> None:
        self.f, self.share, self.job = share.f, share, Parameters(share.parameters)
        self.lanes = isa.vector(self.f, isa.lmuls[-1])
        self.headers = Operands(*share.operands(len(Operands._fields)))
        self.zeros = Matrix(self.job.address + Parameters.SIZE, 0)
        self.width = self.job.tiles.width.get()
        self.depth, self.value_depth = self.headers.q.size(FEATURES), self.headers.out.size(FEATURES)

    def _scratch(self, offset: Value, row: Int = 0, stride: Int = 0) -> Matrix:
        return Matrix(self.share.scratch + offset + row * stride, stride)

    def _even(self, total: Value, most: Value, unit: Value) -> Value:
        """The step that cuts `total` most evenly into the fewest blocks of whole units."""
        return self.f.ceil_div(total, self.f.ceil_div(total, most) * unit) * unit

    def emit(self) -> None:
        f, job, share = self.f, self.job, self.share
        all_queries, all_keys = self.headers.out.size(POSITIONS), self.headers.k.size(POSITIONS)
        block_keys = self._even(all_keys, job.block_keys, self.width)
        with share.pieces() as piece:
            # Later queries come first: under `causal` they see more keys.
            part = job.query_parts - 1 - piece % job.query_parts
            start, stop = (all_queries * index / job.query_parts for index in (part, part + 1))
            at, heads = self._heads_of(piece / job.query_parts)
            with share.blocks(stop - start, job.block_queries) as (block, block_queries):
                block_start = start + block
                seen = self._seen(all_keys, block_start + block_queries)
                with (
                    share.blocks(seen, block_keys) as (key, keys),
                    share.blocks(block_queries, job.chunk_queries) as (done, queries),
                ):
                    share.checkpoint()
                    within = block_queries - done - queries
                    chunk = _Chunk(
                        at=at,
                        heads=heads,
                        query=block_start + within,
                        queries=queries,
                        rows=queries * heads,
                        key=key,
                        keys=self._seen(key + keys, block_start + within + queries) - key,
                        waiting_row=f.where(seen > block_keys, within * heads, 0),
                        stages=done.eq(0),
                        keeps=(block_queries > job.chunk_queries).cast("zext", "i64"),
                    )
                    with f.when(key.eq(0)):
                        self._stage_queries(chunk)
                    with f.when(chunk.keys > 0):
                        self._scores(chunk)
                        self._softmax(chunk)
                        self._weigh_values(chunk)
                    with f.when((key + keys).eq(seen)):
                        self._finish(chunk)

    def _seen(self, keys: Value, stop_query: Value) -> Value:
        """How many of the first `keys` are seen by the queries before `stop_query`."""
        return self.f.where(self.job.causal.ne(0), self.f.min(keys, stop_query), keys)

    def _heads_of(self, index: Value) -> tuple[Operands[Value], Value]:
        """Where one run of heads starts in each operand, and how many it has."""
        f, job, out = self.f, self.job, self.headers.out
        runs, all_heads = f.ceil_div(job.group, job.piece_heads), out.size(HEADS)
        within, group = index % runs * job.piece_heads, index / runs
        batch = f.variable(group * job.group / all_heads)
        head = group * job.group - batch * all_heads + within
        starts = [
            f.variable(x.data + head * x.size(HEADS) / all_heads * x.stride(HEADS)) for x in self.headers
        ]
        with f.loop(out.ndim, counter=f.variable(-HEADS)) as axis:
            position = batch % out.sizes[axis]
            batch.set(batch / out.sizes[axis])
            for start, header in zip(starts, self.headers, strict=True):
                with f.when(axis < header.ndim), f.when(header.sizes[axis] > 1):
                    start.set(start + position * header.strides[axis])
        return Operands(*(start.get() for start in starts)), f.min(job.piece_heads, job.group - within)

    def _stage_rows(
        self,
        stage: Value,
        header: ArrayHeader,
        src: Value,
        dst: Matrix,
        *,
        heads: Int,
        queries: Int,
        columns: Value,
    ) -> None:
        StageArguments.call(
            stage,
            lines=heads,
            rows=queries,
            columns=columns,
            src=src,
            src_line=header.stride(HEADS),
            src_row=header.stride(POSITIONS),
            src_column=header.stride(FEATURES),
            dst=dst.start,
            dst_line=dst.row,
            dst_row=heads * dst.row,
            dst_run=self.width * FLOAT,
        )

    def _queries(self, chunk: _Chunk) -> Matrix:
        return self._scratch(self.job.scratch.queries, chunk.waiting_row, self.job.ld_queries)

    def _sums(self, chunk: _Chunk) -> Matrix:
        return self._scratch(self.job.scratch.sums, chunk.waiting_row, self.job.ld_sums)

    def _states(self, chunk: _Chunk) -> Value:
        return self._scratch(self.job.scratch.states, chunk.waiting_row, RowState.SIZE).start

    def _stage_queries(self, chunk: _Chunk) -> None:
        q = self.headers.q
        src = chunk.at.q + chunk.query * q.stride(POSITIONS)
        self._stage_rows(
            self.job.stage_q,
            q,
            src,
            self._queries(chunk),
            heads=chunk.heads,
            queries=chunk.queries,
            columns=self.depth,
        )

    def _scores(self, chunk: _Chunk) -> None:
        """Always in whole tiles, so that the number of keys needs no kernels of its own."""
        f, job, k, pitch = self.f, self.job, self.headers.k, self.width * FLOAT
        strip, queries = Strip(job.tiles.whole, rows=chunk.rows, columns=self.width), self._queries(chunk)
        inner_steps = self._even(self.depth, job.inner_steps, job.run)
        with f.loop(chunk.keys, self.width) as key:
            panel = self._scratch(job.scratch.keys, chunk.keeps * key, self.depth * FLOAT).start
            keys = f.min(self.width, chunk.keys - key)
            with f.when(chunk.stages):
                with f.when(keys < self.width):
                    fill(self.lanes, panel, self.depth * self.width)
                StageArguments.call(
                    job.stage_k,
                    lines=1,
                    rows=self.depth,
                    columns=keys,
                    src=chunk.at.k + (chunk.key + key) * k.stride(POSITIONS),
                    src_line=0,
                    src_row=k.stride(FEATURES),
                    src_column=k.stride(POSITIONS),
                    dst=panel,
                    dst_line=0,
                    dst_row=pitch,
                    dst_run=0,
                )
            scores = Matrix(self.share.scratch + job.scratch.scores + key * FLOAT, job.ld_scores)
            with f.loop(self.depth, inner_steps) as step:
                strip.multiply(
                    a=Matrix(queries.start + step * FLOAT, queries.row),
                    a_run=job.run * FLOAT,
                    b=Matrix(panel + step * pitch, pitch),
                    init=scores.unless(step.eq(0), self.zeros),
                    c=scores,
                    k=f.min(inner_steps, self.depth - step),
                )

    def _softmax(self, chunk: _Chunk) -> None:
        f, job, header = self.f, self.job, self.headers.mask
        staged, masked = self._scratch(job.scratch.mask, 0, job.ld_scores), header.data.ne(0)
        one_row = (header.stride(HEADS) | header.stride(POSITIONS)).eq(0)
        with f.when(masked):
            src = chunk.at.mask + chunk.query * header.stride(POSITIONS) + chunk.key * header.stride(FEATURES)
            heads, queries = (f.where(one_row, 1, count) for count in (chunk.heads, chunk.queries))
            self._stage_rows(
                job.stage_mask, header, src, staged, heads=heads, queries=queries, columns=chunk.keys
            )
        SoftmaxArguments.call(
            job.softmax,
            scores=self.share.scratch + job.scratch.scores,
            ld_scores=job.ld_scores,
            rows=chunk.rows,
            keys=chunk.keys,
            visible=self._seen(chunk.key + chunk.keys, chunk.query + 1) - chunk.key,
            rows_alike=chunk.heads,
            mask=f.where(masked, staged.start, f.where(job.zero_mask.ne(0), self.zeros.start, 0)),
            ld_mask=f.where(one_row, 0, staged.row),
            scale=job.scale,
            first=chunk.key.eq(0).cast("zext", "i64"),
            states=self._states(chunk),
            sums=self._sums(chunk).start,
            ld_sums=job.ld_sums,
            depth=self.value_depth,
        )

    def _weigh_values(self, chunk: _Chunk) -> None:
        f, job, v, pitch = self.f, self.job, self.headers.v, self.width * FLOAT
        # Values that serve only this chunk pass through L1, all their panels at once.
        passing = f.max(job.inner_steps * self.width / self.value_depth, job.run)
        inner_keys = self._even(chunk.keys, f.where(chunk.keeps.ne(0), job.inner_steps, passing), job.run)
        panel_keys = f.where(chunk.keeps.ne(0), job.block_keys, inner_keys)
        with f.loop(chunk.keys, inner_keys) as key:
            keys = f.min(inner_keys, chunk.keys - key)
            panels = self._scratch(job.scratch.values, chunk.keeps * key, pitch).start
            with f.when(chunk.stages):
                StageArguments.call(
                    job.stage_v,
                    lines=1,
                    rows=keys,
                    columns=self.value_depth,
                    src=chunk.at.v + (chunk.key + key) * v.stride(POSITIONS),
                    src_line=0,
                    src_row=v.stride(POSITIONS),
                    src_column=v.stride(FEATURES),
                    dst=panels,
                    dst_line=0,
                    dst_row=pitch,
                    dst_run=panel_keys * pitch,
                )
            with f.loop(self.value_depth, self.width) as column:
                columns = f.min(self.width, self.value_depth - column)
                sums = Matrix(self._sums(chunk).start + column * FLOAT, job.ld_sums)
                Strip(job.tiles.of(columns), rows=chunk.rows, columns=columns).multiply(
                    a=Matrix(self.share.scratch + job.scratch.scores + key * FLOAT, job.ld_scores),
                    a_run=job.run * FLOAT,
                    b=Matrix(panels + column * panel_keys * FLOAT, pitch),
                    init=sums.unless((chunk.key + key).eq(0), self.zeros),
                    c=sums,
                    k=keys,
                )

    def _finish(self, chunk: _Chunk) -> None:
        f, job, out, sums = self.f, self.job, self.headers.out, self._sums(chunk)
        with f.loop(chunk.rows) as row:
            total, address = RowState.at(self._states(chunk), row).total.get(), sums.start + row * sums.row
            with f.when(total.ne(0.0)):
                scale_row(self.lanes, address, self.value_depth, f.value(1, "float") / total)
            with f.when(total.eq(0.0)):  # every key was masked
                fill(self.lanes, address, self.value_depth)
        with f.loop(chunk.heads) as head:
            FinishArguments.call(
                job.finish,
                sums=sums.start + head * sums.row,
                ld_sums=chunk.heads * sums.row,
                out=chunk.at.out + head * out.stride(HEADS) + chunk.query * out.stride(POSITIONS),
                ld_out=out.stride(POSITIONS),
                rows=chunk.queries,
                n=self.value_depth,
                settings=job.settings.address,
            )
