from arc.scheduler.depth import Depth

# Drafts are nearly free for one sequence, and cost as much as tokens do for many.
SECONDS = {1: [4.0, 4.8, 5.6, 6.4], 64: [6.0, 12.0, 18.0, 24.0]}


def test_an_explicit_depth_is_kept_whatever_is_accepted():
    depth = Depth(2)
    depth.observe(2, 0)
    assert depth.choose(500, 0, 10**6) == 2


def test_the_depth_follows_the_batch_and_its_contexts():
    depth = Depth(3, SECONDS, context_seconds=(1e-4, 1e-3))
    assert depth.choose(1, 1, 100) == 3
    assert depth.choose(40, 40, 100) == 0
    assert depth.choose(1, 1, 30000) == 0
    assert depth.choose(1, 0, 100) == 0


def test_rejections_bring_the_depth_to_zero_and_it_is_tried_again_rarely():
    depth, chosen = Depth(3, SECONDS), []
    for _ in range(1000):
        chosen.append(depth.choose(1, 1, 0))
        if chosen[-1]:
            depth.observe(chosen[-1], 0)
    assert chosen[0] == 3
    assert 0 < sum(chosen[500:]) < 50
    for _ in range(300):
        if drafts := depth.choose(1, 1, 0):
            depth.observe(drafts, drafts)
    assert drafts == 3
