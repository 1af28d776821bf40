import json

import numpy as np
import pytest
from dataset_helpers import run_cli

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import compute_confusion_matrix, compute_scores, evaluate


@pytest.fixture(scope="module")
def expected(street_directory):
    """The matrix of what `predict` gives."""
    segmenter = eadnet.load(size=96, threads=1)
    samples = open_dataset(street_directory).splits["test"]
    return sum(
        compute_confusion_matrix(s.read_labels(), segmenter(s.image_path).labels, 11)
        for s in samples
    )


def test_threads_and_shards_give_one_matrix(street_directory, expected):
    segmenter, dataset = eadnet.load(size=96, threads=3), open_dataset(street_directory)
    np.testing.assert_array_equal(evaluate(segmenter, dataset, "test").matrix, expected)
    shards = (evaluate(segmenter, dataset, "test", shard=(rank, 7)) for rank in range(7))
    np.testing.assert_array_equal(sum(shard.matrix for shard in shards), expected)
    single_threaded = eadnet.load(size=96, threads=1)
    np.testing.assert_array_equal(evaluate(single_threaded, dataset, "test").matrix, expected)


def test_json_has_the_scores_and_their_protocol(street_directory, expected):
    run = run_cli(
        "eval",
        street_directory,
        "--size",
        96,
        "--json",
        before="import sys; sys.modules['torch'] = None",
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["miou"] == compute_scores(expected).miou
    assert result["iou"]["road"] == compute_scores(expected).iou[3]
    assert result["protocol"].items() >= {"split": "test", "images": 6, "size": 96}.items()


def test_the_table_says_what_the_mean_is_over(street_directory, expected):
    scores = compute_scores(expected)
    headline = f"mIoU {scores.miou:.2f} over {scores.scored_class_count} of 11 classes"
    assert headline in run_cli("eval", street_directory, "--size", 96).stdout


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--split", "val", "no split 'val'"),
        ("--submission", "{}/test", "never overwritten"),
        ("--submission", "{}/new", "for Cityscapes"),
        ("--report", "{}/classes.txt", "must end in .html"),
    ],
)
def test_bad_options_get_one_line(street_directory, option, value, message):
    run = run_cli("eval", street_directory, option, value.format(street_directory))
    assert (run.returncode, run.stdout) == (1, "")
    assert message in run.stderr.splitlines()[-1] and "Traceback" not in run.stderr
