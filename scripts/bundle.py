"""Makes a finished, calibrated run a bundled model, with its one score on CamVid's test split.

python scripts/bundle.py CAMVID runs/bundled/camvid [--average-with START]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import evaluate
from eadnet.model.file import BUNDLED, Model, locate_model, read_model, write_model
from eadnet.quantization import quantize

STREETS_CREDIT = (
    "BDD100K (Yu et al.), nuImages (Motional), MOT17 (Milan et al.) and the Road Damage Dataset "
    "(Maeda et al.)"
)


def average_weights(model: Model, initial_model: Model) -> Model:
    """Return the mean of a fine-tuned `model` and its `initial_model`, without calibration."""
    weights = {name: (w + initial_model.weights[name]) / 2 for name, w in model.weights.items()}
    recipe = {**model.provenance.recipe, "averaged_with_init": True}
    provenance = replace(model.provenance, recipe=recipe)
    return replace(model, weights=weights, provenance=provenance, calibration=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, help=f"a directory named {' or '.join(BUNDLED)}")
    parser.add_argument("--average-with", type=Path, help="the model that the run started from")
    args = parser.parse_args()
    model, dataset = read_model(args.run), open_dataset(args.data)
    if args.average_with:
        model = quantize(average_weights(model, read_model(args.average_with)), dataset).model
    if args.run.name not in BUNDLED or not (model.calibration and model.calibration.trusted):
        parser.error("the run must have a bundled model's name, and have passed `eadnet quantize`")

    evaluation = evaluate(eadnet.load(model, precision="float32"), dataset, "test")
    credit, scores = dataset.credit, {"test": evaluation.to_record()}
    if "model_labelled_frames" in model.provenance.recipe:
        credit += f", and model-labelled frames of {STREETS_CREDIT}"
    provenance = replace(model.provenance, data=credit, license=dataset.license, scores=scores)
    colors = read_model(args.run.name).colours  # The run has the colors of CamVid's masks.
    # A large street image is never a map, so it must not get the warning about the training scale.
    model = replace(model, colours=colors, provenance=provenance, training_scale=None)
    write_model(model, locate_model(args.run.name))
    print(f"{args.run.name}: {evaluation.scores.miou:.2f} mIoU on test")


if __name__ == "__main__":
    main()
