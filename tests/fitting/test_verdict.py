import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastatlas.fitting.verdict import Verdict
from fastatlas.topology.plateaus import Plateau

BLOB, RING, EIGHT, TORUS = (1, 0, 0), (1, 1, 0), (1, 2, 0), (1, 2, 1)


def verdict(*answers, margin=3.0):
    return Verdict([betti and Plateau(betti, (0.01, 0.1), margin) for betti in answers])


@pytest.mark.parametrize(
    ("found", "chart_dim", "thickness", "betti", "doubt"),
    [
        (verdict(*[RING] * 5), 1, 0, RING, None),
        (verdict(*[BLOB] * 5), 2, 0, BLOB, None),
        (verdict(*[EIGHT] * 5), 1, 0, EIGHT, None),
        (verdict(*[RING] * 5), 1, 0.6, RING, None),
        (verdict(*[TORUS] * 5), 2, 0.6, TORUS, None),
        (
            verdict(*[RING] * 4, BLOB),
            1,
            0,
            RING,
            "4 of 5 resamples give (1, 1, 0); the others give (1, 0, 0)",
        ),
        (verdict(BLOB, BLOB, RING, RING, None), 1, 0, RING, "2 of 5"),
        (verdict(*[None] * 5), 2, 0, BLOB, "too dense"),
        (verdict(*[RING] * 5, margin=1.2), 1, 0, RING, "only 1.2 times"),
        (verdict(*[BLOB] * 5), 1, 0.6, BLOB, "can hide a loop"),
        (verdict(*[EIGHT] * 5), 1, 0.6, EIGHT, "join parts"),
        (verdict(*[RING] * 5), 2, 0.6, RING, "can hide a loop or void"),
        (verdict(*[(1, 1, 1)] * 5), 2, 0.6, (1, 1, 1), "can hide a loop or void"),
        (verdict(*[BLOB] * 5), 16, 0.9, BLOB, "16-dimensional"),
    ],
)
def test_answers_and_doubts(found, chart_dim, thickness, betti, doubt):
    doubts = " ".join(found.doubts(chart_dim, thickness))
    assert found.betti == betti
    assert doubt in doubts if doubt else not doubts


@given(st.lists(st.sampled_from([BLOB, RING, EIGHT, TORUS, None]), min_size=1, max_size=7))
def test_the_commonest_wins_in_any_order_and_only_unanimity_is_sure(answers):
    found = verdict(*answers)
    assert found.betti == verdict(*reversed(answers)).betti
    assert found.support(found.betti)[0] == max(map(answers.count, (BLOB, RING, EIGHT, TORUS)))
    assert (not list(found.doubts(2, 0))) == (answers.count(found.betti) == len(answers))
