import numpy as np
import pytest
from dataset_helpers import save

from eadnet.media.scene import CLASSES, draw_scene


@pytest.fixture(scope="session")
def street_directory(tmp_path_factory):
    """Six views of one drawn street, in the bundled models' classes."""
    root, scene = tmp_path_factory.mktemp("street"), draw_scene(3, (96, 160))
    for index in range(6):
        view = np.s_[:, 6 * index : 6 * index + 128]
        save(root / f"test/images/{index}.png", scene.image[view])
        save(root / f"test/masks/{index}.png", scene.labels[view])
    save(root / "classes.txt", "\n".join(CLASSES))
    return root
