import pytest


def slow_but_first(cases):
    """For `parametrize`: the default run keeps the first case, and the others are marked slow."""
    first, *others = cases
    values = (case if isinstance(case, tuple) else (case,) for case in others)
    return [first, *(pytest.param(*each, marks=pytest.mark.slow) for each in values)]
