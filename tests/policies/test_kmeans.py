import numpy as np

from evoke_dist.policies import kmeans

MEANS = np.eye(4, 16, dtype=np.float32)
GROUPS = [
    mean + np.random.default_rng(size).normal(0, 0.03, (size, 16)).astype(np.float32)
    for mean, size in zip(MEANS, (200, 40, 10, 3), strict=True)
]
POINTS = np.concatenate(GROUPS)


def test_groups_of_very_different_sizes_are_found():
    centres = kmeans.cluster(POINTS, 4)
    assert np.allclose(centres[centres.argmax(axis=1).argsort()], [group.mean(axis=0) for group in GROUPS], atol=1e-5)


def test_centres_keep_their_order_and_one_without_points_finds_some():
    start = np.array([MEANS[2], MEANS[0], -5 * MEANS[0], MEANS[1]])
    assert kmeans.refine(POINTS, start).argmax(axis=1).tolist() == [2, 0, 3, 1]


def test_fewer_distinct_points_than_centres_are_taken():
    assert np.array_equal(kmeans.cluster(np.tile(MEANS[:1], (4, 1)), 4), np.tile(MEANS[:1], (4, 1)))
