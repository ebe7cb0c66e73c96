"""Holding the garbage collector back leaves the program's own settings as they were."""

import gc

import pytest

from preheat.replay import collector


@pytest.fixture(autouse=True)
def usual_thresholds():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("own", "is_raised"), [(700, True), (0, False), (10**8, False)])
def test_threshold_is_only_raised_and_comes_back_after_an_error(own, is_raised):
    gc.set_threshold(own, 5)
    before = gc.get_threshold()
    with pytest.raises(KeyError), collector.relaxed():
        with collector.relaxed():
            pass
        inside = gc.get_threshold()
        raise KeyError
    assert (inside[0] > own, inside[1:], gc.get_threshold()) == (is_raised, before[1:], before)


def test_threshold_that_the_program_sets_meanwhile_stays():
    with collector.relaxed():
        gc.set_threshold(1234)
    assert gc.get_threshold()[0] == 1234
