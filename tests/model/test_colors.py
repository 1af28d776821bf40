import numpy as np
import pytest

from eadnet.model.colors import make_distinct_colors


@pytest.mark.parametrize(("count", "min_distance"), [(12, 100), (30, 55), (255, 40)])
def test_colors_are_distinct_and_independent_of_the_count(count, min_distance):
    colors = np.array(make_distinct_colors(count))
    distances = np.linalg.norm(colors[:, None] - colors, axis=2)
    assert distances[np.triu_indices(count, 1)].min() >= min_distance
    assert make_distinct_colors(count)[:5] == make_distinct_colors(5)
