import csv
from dataclasses import replace

import numpy as np
import pytest
from dataset_helpers import save, stripes
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import eadnet
from eadnet.backends.base import Inference
from eadnet.datasets import open_dataset
from eadnet.errors import DataError
from eadnet.evaluation import Comparison, compute_confusion_matrix, compute_scores, evaluate, output
from eadnet.segmenter import Segmenter


class RedChannelBackend:
    """A back end whose prediction is written into the image."""

    name, precision = "red channel", "float32"
    is_engine = False

    def run(self, image, working_hw, output_hw, bgr):
        return Inference(image[..., 0].copy(), None, None, None, None)


def evaluate_pairs(root, model_classes, data_classes, *pairs):
    """Evaluate (truth, prediction) pairs of masks."""
    for index, (truth, predicted) in enumerate(pairs):
        save(root / f"test/images/{index}.png", predicted)
        save(root / f"test/masks/{index}.png", truth)
    save(root / "classes.txt", "\n".join(data_classes))
    segmenter = Segmenter(eadnet.load().model, "native", 2, RedChannelBackend())
    segmenter.classes = tuple(model_classes)
    return evaluate(segmenter, open_dataset(root), "test")


@given(st.data(), st.sampled_from([1, 2, 19, 255]))
def test_the_matrix_counts_each_labelled_pixel_once(data, classes):
    ids = st.integers(0, classes - 1)
    truth = data.draw(arrays(np.uint8, (5, 7), elements=ids | st.just(255)))
    predicted = data.draw(arrays(np.uint8, (7, 5), elements=ids)).T
    expected = np.zeros((256, classes), np.int64)
    np.add.at(expected, (truth, predicted), 1)
    np.testing.assert_array_equal(
        compute_confusion_matrix(truth, predicted, classes), expected[:classes]
    )


def test_scores_of_a_worked_example():
    scores = compute_scores(np.array([[6, 2, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]))
    assert scores.iou == (75, 25, 0, None)
    assert scores.precision == (100, pytest.approx(100 / 3), 0, None)
    assert scores.recall == (75, 50, None, None)
    assert (scores.miou, scores.miou_in_truth) == (pytest.approx(100 / 3), 50)
    assert scores.pixel_accuracy == 70
    assert scores.area == (75, 150, None, None)
    assert compute_scores(np.zeros((2, 2), np.int64)).miou is None


def test_a_class_in_neither_truth_nor_prediction_is_left_out(tmp_path):
    evaluation = evaluate_pairs(
        tmp_path, "abc", "abcd", (stripes(0, 0, 1, 255), stripes(0, 1, 1, 2))
    )
    assert output.encode_evaluation(evaluation)["iou"] == {"a": 50, "b": 50, "c": None, "d": None}
    assert output.describe_scores(evaluation).startswith("mIoU 50.00 over 2 of 4 classes")


def test_classes_are_matched_by_name(tmp_path):
    pair = stripes(0, 1, 2), stripes(2, 0, 1)
    evaluation = evaluate_pairs(
        tmp_path, ["cafe\u0301", "ROAD", "sky"], ["Sky", "café", "road"], pair
    )
    assert output.encode_evaluation(evaluation)["iou"] == {"Sky": 100, "café": 100, "road": 100}


def test_a_class_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"the model lacks: x\. The model has: a, b"):
        evaluate_pairs(tmp_path, "ab", "ax", (stripes(0, 1), stripes(0, 1)))


def test_the_worst_images_come_first(tmp_path):
    pairs = [(stripes(0), stripes(*[1] * wrong, *[0] * (10 - wrong))) for wrong in range(11)]
    worst = evaluate_pairs(tmp_path, "ab", "ab", *pairs).find_worst_images()
    assert [(each.miou, each.sample.image_path.stem) for each in worst] == [
        (50 - 5 * wrong, str(wrong)) for wrong in range(10, 2, -1)
    ]


def test_a_missed_small_class_ranks_below_more_wrong_pixels(tmp_path):
    missed = stripes(1, *[0] * 9), stripes(0)
    shifted = stripes(*[1] * 5, *[0] * 5), stripes(*[1] * 3, *[0] * 7)
    worst = evaluate_pairs(tmp_path, "ab", "ab", shifted, missed).find_worst_images()
    assert [each.sample.image_path.stem for each in worst] == ["1", "0"]


def test_each_image_has_a_row_in_the_json_and_the_csv(tmp_path):
    pairs = (stripes(0, 1), stripes(0, 0)), (stripes(0), stripes(0))
    evaluation = evaluate_pairs(tmp_path, "ab", "ab", *pairs)
    images = output.encode_evaluation(evaluation)["images"]
    assert [each["iou"] for each in images] == [{"a": 50, "b": 0}, {"a": 100, "b": None}]
    output.write_image_csv(Comparison({"first": evaluation}, {}), tmp_path / "images.csv")
    assert list(csv.reader((tmp_path / "images.csv").read_text("utf-8-sig").splitlines())) == [
        ["image", "model", "miou", "iou a", "iou b"],
        [images[0]["image"], "first", "25.0", "50.0", "0.0"],
        [images[1]["image"], "first", "100.0", "100.0", ""],
    ]


def test_names_stay_text_in_the_csv(tmp_path):
    names = ["a, b", "=1+1", "@SUM(A1)", "-x", "Straße"]
    evaluation = evaluate_pairs(tmp_path, "abcde", "abcde", (stripes(0, 1), stripes(0, 1)))
    comparison = Comparison({"=model": replace(evaluation, classes=names)}, {})
    output.write_class_csv(comparison, tmp_path / "scores.csv")
    rows = list(csv.reader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [row[0] for row in rows] == ["class", "a, b", "'=1+1", "'@SUM(A1)", "'-x", "Straße"]
    assert rows[1][1:] == ["100.0", "100.0", "100.0", "1200", "100.0", "'=model"]
