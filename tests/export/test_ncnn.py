import json

import pytest
from random_models import make_random_model

pytest.importorskip("onnxruntime")
pytest.importorskip("ncnn")

import eadnet
from eadnet.export.ncnn import export_ncnn
from eadnet.model.bands import Bands


@pytest.mark.parametrize(("name", "frame_hw"), [("camvid", (70, 100)), ("camvid-paper", (64, 96))])
def test_ncnn_agrees_with_the_engine(tmp_path, name, frame_hw):
    assert export_ncnn(name, tmp_path, frame_hw) >= 99.9
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["model.json", "model.ncnn.bin", "model.ncnn.param"]
    description = json.loads((tmp_path / "model.json").read_text())
    assert (description["classes"][3], "non-commercial" in description["notice"]) == ("road", True)


def test_raw_sensor_bands_are_rejected(tmp_path):
    model = make_random_model(bands=Bands("uint16", ((0, 4095),)))
    with pytest.raises(eadnet.OptionError, match="8-bit bands"):
        export_ncnn(model, tmp_path, (32, 32))
