"""Segmenting images, directories, videos, cameras and streams."""

from eadnet.prediction.records import Frame, Outcome, PredictOptions, get_class_fractions
from eadnet.prediction.run import predict, stream

__all__ = ["Frame", "Outcome", "PredictOptions", "get_class_fractions", "predict", "stream"]
