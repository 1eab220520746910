"""The driver of attention.

    for each piece: some queries, of heads that share their keys and values
      for each block of queries           they, their scores and their sums of values stay in L2
        for each block of keys            a checkpoint
          scores = queries @ keys.T       keys are staged through L1, a panel at a time
          the running softmax
          sums += weights @ values        values are staged through L1 too

A row is one query of one head, and a query's heads lie together. Staged queries and scores lie in planes: a
run of columns from every row, and then the next run. So tiles pass through each plane from end to end.

Keys and values may come from a cache instead. A few rows read its panels as they lie, and stage nothing.
A head that fits L1 uses dense float32 queries, values and out as they lie, since copies would evict them.

Under `causal`, each stage leaves out the rows that see none of its keys. Sizes and strides are read from the
operands, so one job serves many lengths. A row's bits depend only on the blocks of keys, and not on threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.kv_cache import FEATURES, HEADS, PANEL, POSITIONS, StoredHead
from brgemm.kernels.drivers.softmax import RowState, SoftmaxArguments
from brgemm.kernels.micro.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.micro.strips import Matrix, Strip, StripTiles
from brgemm.kernels.moves.stage import StageArguments, fill, stage_matrix
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share

T = TypeVar("T")
CACHE_OPERANDS = 2  # its storage and its length follow the others. k and v are already written after its end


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
    panels: Word  # of keys, or of values. See `_panels_over`


class Parameters(Struct):
    """Zeros follow, as many as a row of the mask has."""

    scale: Float
    masked_rows: Float  # what a query gives if all of its keys are masked
    causal: Word
    capacity: Word  # of a cache
    zero_mask: Word  # there is no mask, but the softmax needs one for this scale
    group: Word  # heads that share their keys and values
    piece_heads: Word  # the most of those in a piece
    query_parts: Word  # pieces that the queries are cut into

    block_queries: Word  # each of these is the most
    mask_queries: Word  # whose mask is staged at a time
    block_keys: Word
    inner_keys: Word  # whose values are staged at a time
    inner_depth: Word  # of a panel of keys, that a tile takes at a time
    small_head: Word  # floats in queries, scores and values. With fewer, they are used as they lie

    plane: Word  # in scratch, in bytes
    ld_mask: Word
    ld_sums: Word
    scratch: Scratch

    score_tiles: StripTiles
    narrow_keys: Word  # the width of their tail; or 0 if they have none
    value_tiles: StripTiles
    stage_q: Word  # addresses
    stage_k: Word  # both are 0 if tiles read a cache as it lies
    stage_v: Word
    stage_mask: Word
    softmax: Word
    finish: Word
    settings: FinishSettings


@dataclass(frozen=True)
class AttentionDriver(Routine):
    run: int  # columns in a plane
    width: int  # of a whole tile
    cached: bool

    def emit(self, isa: Isa) -> Function:
        share = Share()
        (_CachedLoops if self.cached else _Loops)(share, isa, self.run, self.width).emit()
        return share.f


@dataclass(frozen=True)
class _Rows:
    """Some queries of a piece's heads."""

    at: Operands[Value]  # the first head
    heads: Value
    query: Value
    queries: Value
    offset: Int = 0  # of the first row, in the block

    @property
    def count(self) -> Value:
        return self.queries * self.heads

    def part(self, first: Value, queries: Value) -> "_Rows":
        return replace(
            self, query=self.query + first, queries=queries, offset=first * self.heads + self.offset
        )


def _is_dense(header: ArrayHeader) -> Value:
    """Whether a head of floats has its rows one after another."""
    return header.stride(FEATURES).eq(FLOAT) & header.stride(POSITIONS).eq(header.size(FEATURES) * FLOAT)


class _Loops:
    def __init__(self, share: Share, isa: Isa, run: int, width: int) -> None:
        self.f = share.f
        self.share = share
        self.job = Parameters(share.parameters)
        self.run = run
        self.run_bytes = run * FLOAT
        self.width = width
        self.lanes = isa.vector(self.f, isa.lmuls[-1])
        self.headers = Operands(*share.operands(len(Operands._fields)))
        self.zeros = Matrix(self.job.address + Parameters.SIZE, 0)
        self.depth = self.headers.q.size(FEATURES)
        self.value_depth = self.headers.out.size(FEATURES)
        self.keys = self.headers.k.size(POSITIONS)
        self.past: Int = 0  # under `causal`, query i sees the keys up to this many past key i

    def emit(self) -> None:
        f, job, share = self.f, self.job, self.share
        all_queries = self.headers.out.size(POSITIONS)
        block_keys = self._even(f.max(self.keys, 1), job.block_keys, self.width)
        block_queries = self._even(f.ceil_div(all_queries, job.query_parts), job.block_queries, 1)
        floats = block_queries * (self.depth + self.keys) + self.keys * self.value_depth
        self._lies = Operands(*(_is_dense(x) & (floats < job.small_head) for x in self.headers))
        with share.pieces() as piece:
            # Later queries come first: under `causal` they see more keys.
            part = job.query_parts - 1 - piece % job.query_parts
            start, stop = (all_queries * index / job.query_parts for index in (part, part + 1))
            at, heads = self._heads_of(piece / job.query_parts)
            with share.blocks(stop - start, block_queries) as (query, queries):
                rows = _Rows(at, heads, start + query, queries)
                seen = self._seen(self.keys, rows.query + queries)
                self._has_one_block = seen < block_keys + 1
                with share.blocks(f.max(seen, 1), block_keys) as (key, keys):
                    share.checkpoint()
                    with f.when(key.eq(0)):
                        self._start(rows)
                    with f.when(seen > 0):
                        self._score(rows, key, keys)
                        self._softmax(self._seeing(rows, key), key, keys)
                    with f.when(key.eq(0)):  # only now, so that they are still in L1 for the tiles
                        sums = self._sums(rows)
                        fill(self.lanes, sums.start, rows.count * sums.row / FLOAT)
                    with f.when(seen > 0):
                        self._weigh_values(rows, key, keys)
                self._finish(rows)

    def _start(self, rows: _Rows) -> None:
        """A row that sees no key keeps these zeros."""
        job = self.job
        with self.f.when(self._lies.q.eq(0)):
            self._stage_rows(job.stage_q, self.headers.q, rows.at.q, rows, self.depth, self._queries(rows))
        fill(self.lanes, self._state(0).address, rows.count * (RowState.SIZE // FLOAT))

    def _even(self, total: Value, most: Value, unit: Int) -> Value:
        """The step that cuts `total` most evenly into the fewest blocks of whole units."""
        return self.f.ceil_div(total, self.f.ceil_div(total, most) * unit) * unit

    def _seen(self, keys: Value, stop_query: Value) -> Value:
        """How many of the first `keys` are seen by the queries before `stop_query`."""
        return self.f.where(self.job.causal.ne(0), self.f.min(keys, stop_query + self.past), keys)

    def _seeing(self, rows: _Rows, key: Value) -> _Rows:
        """Those of the rows that may see this key."""
        blind = self.f.where(self.job.causal.ne(0), self.f.max(key - rows.query - self.past, 0), 0)
        return rows.part(blind, rows.queries - blind)

    def _heads_of(self, index: Value) -> tuple[Operands[Value], Value]:
        """Where one run of heads starts in each operand, and how many it has."""
        f, job = self.f, self.job
        out = self.headers.out
        runs = f.ceil_div(job.group, job.piece_heads)
        all_heads = out.size(HEADS)
        within = index % runs * job.piece_heads
        group = index / runs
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

    def _planes(self, part: Value, rows: _Rows, column: Int) -> Matrix:
        """A matrix in scratch, from a column that starts a plane."""
        offset = self.f.value(column) / self.run * self.job.plane + rows.offset * self.run_bytes
        return Matrix(self.share.scratch + part + offset, self.run_bytes, plane=self.job.plane)

    def _dense(self, head: Value, width: Value, row: Value, column: Int) -> Matrix:
        return Matrix(head + (row * width + column) * FLOAT, width * FLOAT, plane=self.run_bytes)

    def _queries(self, rows: _Rows, feature: Int = 0) -> Matrix:
        staged = self._planes(self.job.scratch.queries, rows, feature)
        return staged.unless(self._lies.q, self._dense(rows.at.q, self.depth, rows.query, feature))

    def _scores(self, rows: _Rows, key: Int = 0) -> Matrix:
        return self._planes(self.job.scratch.scores, rows, key)

    def _sums(self, rows: _Rows, column: Int = 0) -> Matrix:
        start = self.share.scratch + self.job.scratch.sums + rows.offset * self.job.ld_sums
        own = Matrix(start + column * FLOAT, self.job.ld_sums, plane=self.run_bytes)
        return own.unless(self._lies.out, self._dense(rows.at.out, self.value_depth, rows.query, column))

    def _state(self, row: Int) -> RowState:
        return RowState.at(self.share.scratch + self.job.scratch.states, row)

    def _stage_rows(
        self, stage: Value, header: ArrayHeader, src: Value, rows: _Rows, columns: Value, dst: Matrix
    ) -> None:
        StageArguments.call(
            stage,
            lines=rows.heads,
            rows=rows.queries,
            columns=columns,
            src=src + rows.query * header.stride(POSITIONS),
            src_line=header.stride(HEADS),
            src_row=header.stride(POSITIONS),
            src_column=header.stride(FEATURES),
            dst=dst.start,
            dst_line=dst.row,
            dst_row=rows.heads * dst.row,
            dst_run=dst.plane,
        )

    def _panels_over(self, part: Value) -> Value:
        """With one block of keys, they lie over the sums and values over the queries, which are in L1."""
        return self.share.scratch + self.f.where(self._has_one_block, part, self.job.scratch.panels)

    def _empty_panel(self, start: Value, columns: Value, rows: Value) -> Matrix:
        """Columns past the last are multiplied too, and stale bits there might be slow subnormals."""
        panel = Matrix(start, self.width * FLOAT)
        with self.f.when(columns < self.width):
            fill(self.lanes, panel.start, rows * self.width)
        return panel

    def _key_panel(self, rows: _Rows, key: Value, keys: Value) -> Matrix:
        """So many keys as the columns of a panel. After a whole one, spare columns keep what they held."""
        k = self.headers.k
        panel = self._empty_panel(self._panels_over(self.job.scratch.sums), key + keys, self.depth)
        transposed = Matrix(rows.at.k + key * k.stride(POSITIONS), k.stride(FEATURES))
        stage_matrix(self.job.stage_k, transposed, k.stride(POSITIONS), panel, rows=self.depth, columns=keys)
        return panel

    def _value_panels(self, rows: _Rows, key: Value, keys: Value) -> Callable[[Value], Matrix]:
        """So many keys' values, as a function that gives the panel from a feature on."""
        v = self.headers.v
        ldb = self.width * FLOAT
        values = Matrix(rows.at.v + key * v.stride(POSITIONS), v.stride(POSITIONS))
        panels = Matrix(self._panels_over(self.job.scratch.queries), ldb, plane=keys * ldb)
        with self.f.when(self._lies.v.eq(0)):
            stage_matrix(
                self.job.stage_v, values, v.stride(FEATURES), panels, rows=keys, columns=self.value_depth
            )
        return lambda feature: Matrix(panels.start + feature * keys * FLOAT, ldb).unless(
            self._lies.v, replace(values, start=values.start + feature * FLOAT)
        )

    def _score(self, block: _Rows, first_key: Value, block_keys: Value) -> None:
        f, job = self.f, self.job
        with f.loop(block_keys, self.width) as key:
            keys = f.min(self.width, block_keys - key)
            rows = self._seeing(block, first_key + key)
            panel = self._key_panel(rows, first_key + key, keys)
            columns = f.where(keys > job.narrow_keys, self.width, job.narrow_keys)
            scores = self._scores(rows, key)
            strip = Strip(job.score_tiles.of(columns), rows=rows.count, columns=columns)
            with f.loop(self.depth, job.inner_depth) as step:
                strip.multiply(
                    a=self._queries(rows, step),
                    b=replace(panel, start=panel.start + step * panel.row),
                    init=scores.unless(step.eq(0), self.zeros),
                    c=scores,
                    k=f.min(job.inner_depth, self.depth - step),
                )

    def _softmax(self, block: _Rows, key: Value, keys: Value) -> None:
        f, job = self.f, self.job
        header = self.headers.mask
        staged = Matrix(self.share.scratch + job.scratch.mask, job.ld_mask, plane=self.run_bytes)
        masked = header.data.ne(0)
        one_row = (header.stride(HEADS) | header.stride(POSITIONS)).eq(0)
        at_a_time = f.where(one_row, block.queries, job.mask_queries)
        with f.loop(block.queries, at_a_time) as query:
            rows = block.part(query, f.min(at_a_time, block.queries - query))
            with f.when(masked):
                heads, queries = (f.where(one_row, 1, count) for count in (rows.heads, rows.queries))
                distinct = replace(rows, heads=heads, queries=queries)
                src = rows.at.mask + key * header.stride(FEATURES)
                self._stage_rows(job.stage_mask, header, src, distinct, keys, staged)
            SoftmaxArguments.call(
                job.softmax,
                scores=self._scores(rows).start,
                scores_plane=job.plane,
                rows=rows.count,
                keys=keys,
                visible=self._seen(key + keys, rows.query + 1) - key,
                rows_alike=rows.heads,
                mask=f.where(masked, staged.start, f.where(job.zero_mask.ne(0), self.zeros.start, 0)),
                ld_mask=f.where(one_row, 0, staged.row),
                scale=job.scale,
                masked_rows=job.masked_rows,
                first=key.eq(0).cast("zext", "i64"),
                states=self._state(rows.offset).address,
                sums=self._sums(rows).start,
                ld_sums=self._sums(rows).row,
                depth=self.value_depth,
            )

    def _weigh_values(self, block: _Rows, first_key: Value, block_keys: Value) -> None:
        f, job = self.f, self.job
        inner_keys = self._even(block_keys, job.inner_keys, self.run)
        with f.loop(block_keys, inner_keys) as key:
            keys = f.min(inner_keys, block_keys - key)
            rows = self._seeing(block, first_key + key)
            panel_from = self._value_panels(rows, first_key + key, keys)
            with f.loop(self.value_depth, self.width) as column:
                columns = f.min(self.width, self.value_depth - column)
                sums = self._sums(rows, column)
                Strip(job.value_tiles.of(columns), rows=rows.count, columns=columns).multiply(
                    a=self._scores(rows, key),
                    b=panel_from(column),
                    init=sums,
                    c=sums,
                    k=keys,
                )

    def _finish(self, rows: _Rows) -> None:
        job = self.job
        out = self.headers.out
        sums = self._sums(rows)
        with self.f.loop(rows.heads) as head:
            FinishArguments.call(
                job.finish,
                sums=sums.start + head * sums.row,
                ld_sums=rows.heads * sums.row,
                out=rows.at.out + head * out.stride(HEADS) + rows.query * out.stride(POSITIONS),
                ld_out=out.stride(POSITIONS),
                rows=rows.queries,
                n=self.value_depth,
                row_scale=self._state(head).reciprocal.address,
                ld_row_scale=rows.heads * RowState.SIZE,
                settings=job.settings.address,
            )


class _CachedLoops(_Loops):
    """Past the cache's end a panel of keys may hold anything. The softmax overwrites those scores."""

    def __init__(self, share: Share, isa: Isa, run: int, width: int) -> None:
        super().__init__(share, isa, run, width)
        *_, storage, length = share.operands(len(Operands._fields) + CACHE_OPERANDS)
        self.keys = length.data.load() + self.keys
        self.past = self.keys - self.headers.out.size(POSITIONS)
        self.headers = self.headers._replace(k=storage, v=storage)
        mask_keys = self.headers.mask.size(FEATURES)
        with self.f.when(mask_keys.ne(1) & mask_keys.ne(self.keys) & mask_keys.ne(self.job.capacity)):
            share.refuse()

    def _key_panel(self, rows: _Rows, key: Value, keys: Value) -> Matrix:
        head = StoredHead(self.headers.k, rows.at.k)
        return self._panel(lambda column: head.keys(key + column), self.depth, keys)

    def _value_panels(self, rows: _Rows, key: Value, keys: Value) -> Callable[[Value], Matrix]:
        head = StoredHead(self.headers.v, rows.at.v)
        return lambda feature: self._panel(
            lambda column: head.values(key, feature + column),
            keys,
            self.f.min(self.width, self.value_depth - feature),
        )

    def _panel(self, stored: Callable[[Int], Matrix], rows: Value, columns: Value) -> Matrix:
        """A matrix that `stored` gives from any column on: where it lies, or else its staged copy."""
        f = self.f
        staging = self.job.stage_k.ne(0)
        staged = Matrix(self.share.scratch + self.job.scratch.panels, self.width * FLOAT)
        with f.when(staging):
            self._empty_panel(staged.start, columns, rows)
            with f.loop(columns, PANEL) as column:
                dst = replace(staged, start=staged.start + column * FLOAT)
                count = f.min(PANEL, columns - column)
                stage_matrix(
                    self.job.stage_k, stored(column), self.headers.k.itemsize, dst, rows=rows, columns=count
                )
        return stored(0).unless(staging, staged)
