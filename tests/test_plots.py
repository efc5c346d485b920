import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

from eyelib import plots
from eyelib.errors import EyelibError


def test_a_square_map_is_stretched_over_a_wide_scan_with_a_colour_bar():
    heat = np.eye(8)
    ax, *others = plots.heat_maps([Image.new("RGB", (90, 30))], [heat], ["a scan"], "")
    scan, overlay = ax.images
    assert overlay.get_extent() == scan.get_extent() == [-0.5, 89.5, 29.5, -0.5]
    assert ax.get_aspect() == 1
    assert ax.figure.axes[-1].get_ylim() == (0, 1)
    assert len(ax.figure.axes) == len(others) + 2
    plt.close(ax.figure)


def test_an_outline_lies_on_its_lesion_in_the_second_view():
    lesion = np.zeros((2, 20, 20), dtype=bool)
    lesion[1, 2:6, 10:14] = True
    ax, _ = plots.heat_maps([np.zeros((2, 3, 20, 20))], [None], ["an eye"], "", [lesion])
    corners = ax.collections[0].get_paths()[0].get_extents().get_points()
    np.testing.assert_allclose(corners, [[29.5, 1.5], [33.5, 5.5]])
    plt.close(ax.figure)


@pytest.mark.parametrize("value", [0, 0.7, np.nan])
def test_a_constant_map_is_not_drawn(value):
    with pytest.raises(EyelibError, match="'a scan' is constant"):
        plots.heat_maps([Image.new("RGB", (9, 3))], [np.full((4, 4), value)], ["a scan"], "")
