import itertools

import numpy as np

from brgemm.graph.memory import LINE, Lifetime, plan_arena


def test_buffers_that_live_together_lie_apart():
    rng = np.random.default_rng(0)
    for _ in range(200):
        buffers = [Lifetime(int(rng.integers(1, 999)), *sorted(rng.integers(0, 9, 2))) for _ in range(12)]
        offsets, total = plan_arena(buffers)
        for (a, at_a), (b, at_b) in itertools.combinations(zip(buffers, offsets, strict=True), 2):
            together = a.first <= b.last and b.first <= a.last
            assert not together or at_a + a.size <= at_b or at_b + b.size <= at_a
        assert all(at % LINE == 0 and at + x.size <= total for x, at in zip(buffers, offsets, strict=True))


def test_a_chain_needs_room_for_two():
    assert plan_arena([Lifetime(640, step, step + 1) for step in range(50)])[1] == 2 * 640
