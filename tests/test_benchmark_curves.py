import pytest

from benchmarks.steering_plot import Point, share_at

CURVE = [Point(10, 0.1, 0.96), Point(40, 0.7, 0.95)]


@pytest.mark.parametrize(("perplexity", "share"), [(5, 0.1), (20, 0.4), (80, 0.7)])
def test_a_curve_is_interpolated_in_log_perplexity_and_flat_beyond_its_ends(perplexity, share):
    assert share_at(CURVE, perplexity) == pytest.approx(share)


def test_a_looping_setting_does_not_count_at_its_low_perplexity():
    assert share_at([*CURVE, Point(15, 1.0, 0.5)], 20) == pytest.approx(0.4)
