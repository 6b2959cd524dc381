import statistics
from collections import Counter

from evoke_dist.store import placement


def test_at_200_nodes_placement_is_even_and_a_join_moves_about_its_share():
    ids, keys = [f"store {number}" for number in range(201)], [number.to_bytes(32, "big") for number in range(4000)]
    rankings = [placement.ranked(key, ids)[:3] for key in keys]
    before = [[id for id in ranking if id != ids[-1]][:2] for ranking in rankings]
    assert before[:50] == [placement.ranked(key, ids[:-1])[:2] for key in keys[:50]]
    loads = Counter(id for replicas in before for id in replicas)
    assert len(loads) == 200
    assert statistics.pstdev(loads.values()) < 1.1 * 40**0.5  # no more uneven than chance alone
    moved = sum(ids[-1] in ranking[:2] for ranking in rankings) / (2 * len(keys))
    assert 0.6 / 201 < moved < 1.5 / 201
