"""Many ranks, as threads on a real store."""

import concurrent.futures

import pytest
import torch.distributed as dist

from benchmarks import scale
from bridge_client import BridgeError
from bridge_client._ranks.group import Group
from tests.rig.selection import full


@pytest.mark.parametrize("least", [30, full(100)])
def test_ten_times_the_ranks_cost_at_most_twelve_times_the_bytes(least):
    few, many = (scale.measure(ranks, steady_seconds=2) for ranks in (least, 10 * least))
    assert few["exchanges"] == many["exchanges"] == scale.EXCHANGES
    for figure in ("said", "checkpoint"):
        assert 0 < many[figure] <= 12 * few[figure], (few, many)
    # 10,000 looks a second.
    assert 0 < many["steady"] < 400_000


class BeforeAppend:
    """A store as PyTorch 2.0 has it."""

    def __init__(self, store):
        for name in ("set", "get", "add", "compare_set", "delete_key"):
            setattr(self, name, getattr(store, name))


def on_all(store, size, work):
    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: work(Group(store, rank, size)), range(size)))


@pytest.mark.parametrize("kind", [lambda store: store, BeforeAppend])
def test_exchanges_give_every_rank_its_due_and_leave_little_behind(kind):
    def work(group):
        large = bytes([group.rank]) * (9 << 20 if group.rank == 3 else 1)
        for turn in range(30):
            assert group.collect(group.rank or None, list, on=turn % 7) == [None, 1, 2, 3, 4, 5, 6]
            assert group.on(turn % 7, lambda: group.rank) == turn % 7
        for count in (0, 1, 3, 20):
            shared = group.share(lambda: list(map(str, range(count))), lambda _: group.rank, dict)  # noqa: B023
            assert shared == {str(item): item % 7 for item in range(count)}
        with pytest.raises(ZeroDivisionError if group.rank == 5 else BridgeError, match="by zero"):
            group.each(lambda: 1 / (group.rank - 5))
        states = group.bytes_to_first(large)
        assert (group.any(group.rank == 6), group.all(group.rank != 6), group.any(0)) == (True, False, False)
        return [(state[0], len(state)) for state in states]

    first, *others = on_all(kind(store := dist.HashStore()), 7, work)
    assert first == [(rank, 9 << 20 if rank == 3 else 1) for rank in range(7)] and not any(others)
    assert store.num_keys() < 10


def test_ranks_find_each_other_on_a_store_that_a_crash_has_left_untidy():
    store = dist.HashStore()
    assert on_all(store, 3, lambda group: group.collect(1, sum)) == [3] * 3
    # A rank that died as it waited for the others.
    store.add("rb/tickets", 1)
    assert on_all(store, 4, lambda group: group.collect(2, sum)) == [8] * 4
