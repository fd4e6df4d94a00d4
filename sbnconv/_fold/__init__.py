"""Folds BatchNorm into the weights around it, in an ONNX graph. Never imports torch."""

from sbnconv._fold.folding import fold_model
from sbnconv._fold.results import Folded, FoldResult, Kept, LayerUse, Obstacle, Step, Unused

__all__ = ["FoldResult", "Folded", "Kept", "LayerUse", "Obstacle", "Step", "Unused", "fold_model"]
