"""Folds BatchNorm into the weights around it, in an ONNX graph. Never imports torch."""

from sbnconv._fold.folding import NOT_IN_GRAPH, FoldResult, fold_model

__all__ = ["NOT_IN_GRAPH", "FoldResult", "fold_model"]
