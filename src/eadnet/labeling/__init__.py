"""A model's labels for new frames, as shapes that a person can correct in a labeling tool."""

from eadnet.labeling.labeler import LabelingResult, label_sources

__all__ = ["LabelingResult", "label_sources"]
