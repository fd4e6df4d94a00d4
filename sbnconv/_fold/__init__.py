"""Folds BatchNorm into the weights around it, in an ONNX graph. Never imports torch."""

from sbnconv._fold import absorbing, passing  # They register their rules.
from sbnconv._fold.affine import CannotFold
from sbnconv._fold.folding import (
    Direction,
    Folded,
    FoldResult,
    LayerUse,
    NotFolded,
    Step,
    Unused,
    fold_model,
    plan_fold,
    require_affine,
)
from sbnconv._fold.rewrite import WeightStore
