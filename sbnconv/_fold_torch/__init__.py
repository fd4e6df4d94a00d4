"""Folds BatchNorm in a copy of a PyTorch model. Importing this imports torch.

The model's runs are recorded as a graph, on which the rules of `_fold` decide.
"""

from sbnconv._fold_torch.copy import ModelCopy
from sbnconv._fold_torch.plan import Fold, plan_folds
