import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastatlas.fitting.votes import Vote, is_closed, support, winner, without_pinched_voids
from fastatlas.geometry import Cover

BLOB, RING, EIGHT, SPHERE, TORUS = (1, 0, 0), (1, 1, 0), (1, 2, 0), (1, 0, 1), (1, 2, 1)


def votes(*answers, clarity=1.0):
    return [Vote(betti, clarity, Cover(torch.zeros(1, 1), 1.0), is_curve=False) for betti in answers]


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        (votes(*[BLOB] * 8, TORUS, TORUS), TORUS),
        (votes(*[BLOB] * 8, TORUS), BLOB),
        (votes(*[RING] * 8) + votes(TORUS, TORUS, clarity=0.5), RING),
        (votes(BLOB, BLOB, RING, EIGHT, SPHERE), BLOB),
        (votes(RING, clarity=0.3) + votes(BLOB, clarity=0.2), RING),
        ([], BLOB),
    ],
    ids=["fine covers agree", "one cover", "unclear covers", "chance differs", "none believed", "no votes"],
)
def test_the_richest_answer_that_covers_agree_on_wins(cast, expected):
    assert winner(cast) == expected


@given(st.lists(st.sampled_from([BLOB, RING, EIGHT, TORUS]), min_size=2, max_size=9), st.randoms())
def test_an_answer_given_twice_beats_those_with_fewer_features_in_any_order(answers, random):
    answers.append(answers[0])
    random.shuffle(answers)
    repeated = [betti for betti in answers if answers.count(betti) > 1]
    assert winner(votes(*answers)) == max(repeated, key=sum)
    assert sum(support(votes(*answers)).values()) == len(answers)


def test_extra_voids_count_only_if_the_finest_covers_all_show_them():
    def answers(*ladder):
        return [vote.betti for vote in without_pinched_voids(votes(*ladder))]

    assert answers((1, 0, 3), (1, 0, 2), (1, 0, 2), SPHERE) == [SPHERE] * 4
    assert answers((1, 0, 3), *[(1, 1, 2)] * 3) == [SPHERE, *[(1, 1, 2)] * 3]


def test_closed_curves_and_surfaces():
    answers = [BLOB, RING, EIGHT, SPHERE, TORUS, (2, 2, 0), (2, 1, 0), (1, 1, 1), (2, 2, 2)]
    assert [betti for betti in answers if is_closed(betti, 1)] == [RING, (2, 2, 0)]
    assert [betti for betti in answers if is_closed(betti, 2)] == [SPHERE, TORUS, (2, 2, 2)]
