from arc.scheduler.depth import Depth

# Drafts are nearly free for one sequence, and cost as much as tokens do for many.
SECONDS = {1: {0: 4.0, 1: 4.8, 2: 5.6, 3: 6.4}, 64: {0: 6.0, 1: 12.0, 2: 18.0, 3: 24.0}}


def test_an_explicit_depth_is_kept_whatever_is_accepted():
    depth = Depth(2)
    depth.observe(2, 0)
    assert depth.choose(500, 10**6) == 2


def test_the_depth_follows_the_batch_and_its_contexts():
    depth = Depth(3, SECONDS, context_seconds=(1e-4, 1e-3))
    assert depth.choose(1, 100) == 3
    assert depth.choose(40, 100) == 0
    assert depth.choose(1, 30000) == 0


def test_rejections_bring_the_depth_to_zero_and_it_is_tried_again_rarely():
    depth, chosen = Depth(3, SECONDS), []
    for _ in range(1000):
        chosen.append(depth.choose(1, 0))
        if chosen[-1]:
            depth.observe(chosen[-1], 0)
    assert chosen[0] == 3
    assert 0 < sum(chosen[500:]) < 50
    for _ in range(300):
        if drafts := depth.choose(1, 0):
            depth.observe(drafts, drafts)
    assert drafts == 3


def test_a_block_drafter_goes_deep_only_in_small_batches_and_pays_for_its_context_once():
    assert Depth(6).choices(1) == [0, 1, 2, 3, 5, 6]
    assert Depth(15).choices(128) == [0, 1, 2, 3, 5, 7]
    assert Depth(15).choices(512) == Depth(3).choices(512) == [0, 1, 2, 3]
    for one_pass, expected in ((True, 7), (False, 1)):
        depth = Depth(7, {1: {0: 4.0, 1: 4.5, 7: 4.6}}, (0.0, 1e-3), one_pass)
        assert depth.choose(1, 1500) == expected


def test_confidence_moves_the_depth_before_any_draft_is_rejected():
    def chosen(bias, latest):
        """Four in five drafts are kept, while the drafter's usual confidence is off by a factor."""
        depth = Depth(3, {64: {0: 6.0, 1: 8.0, 2: 9.5, 3: 11.0}})
        for chance in [0.8] * 50 + [latest]:
            depth.choose(50, 0)
            for accepted in [1] * 40 + [0] * 10:
                depth.observe(1, accepted)
            depth.foresee([50, 50 * chance * bias])
        return depth.choose(50, 0)

    assert [chosen(bias, 0.8) for bias in (1, 0.3)] == [3, 3]
    assert [chosen(bias, 0.2) for bias in (1, 0.3)] == [0, 0]
