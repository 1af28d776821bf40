"""Scoring and comparing models on labeled images."""

from eadnet.evaluation.comparison import Comparison, compare_models
from eadnet.evaluation.evaluator import Evaluation, evaluate
from eadnet.evaluation.metrics import Scores, compute_confusion_matrix, compute_scores

__all__ = [
    "Comparison",
    "Evaluation",
    "Scores",
    "compare_models",
    "compute_confusion_matrix",
    "compute_scores",
    "evaluate",
]
