"""What BatchNorm layers there are, where they are in a model, and how one changes class. No torch."""

from sbnconv._layers.caveats import losses, other_notes, training_notes
from sbnconv._layers.changes import Change, apply_changes, reversal
from sbnconv._layers.contents import Contents
from sbnconv._layers.families import INPLACE_ABN, Family, Kind, family_of
from sbnconv._layers.goal import Goal, Target, check_goal, parse_target
from sbnconv._layers.layers import ROLES, Layer, find_layers, layers_among, layers_from_keys
from sbnconv._layers.modules import (
    AnyModule,
    FoundModule,
    Place,
    attributes,
    children,
    class_name,
    class_path,
    find_modules,
    has_forward_hooks,
    is_module,
    plain_attributes,
    registry,
    state_dict_of,
)
from sbnconv._layers.obstacles import Usage
from sbnconv._layers.old_models import add_missing_defaults
from sbnconv._layers.patterns import LayerPatterns
from sbnconv._layers.prefixes import prefix_remover, renamed_keys, strip_prefixes
from sbnconv._layers.targets import Kept, decide, replace_foreign_classes, running_would_help
from sbnconv._layers.wrappers import (
    DATA_PARALLEL,
    SYNC_DATA_PARALLEL,
    Wrapper,
    clear_device_ids,
    disarm_wrappers,
    follow_layers,
    has_device_ids,
    home_device,
    removable_wrappers,
    unwrap,
    wrapped_child,
    wrapper_of,
)

__all__ = [
    "DATA_PARALLEL",
    "INPLACE_ABN",
    "ROLES",
    "SYNC_DATA_PARALLEL",
    "AnyModule",
    "Change",
    "Contents",
    "Family",
    "FoundModule",
    "Goal",
    "Kept",
    "Kind",
    "Layer",
    "LayerPatterns",
    "Place",
    "Target",
    "Usage",
    "Wrapper",
    "add_missing_defaults",
    "apply_changes",
    "attributes",
    "check_goal",
    "children",
    "class_name",
    "class_path",
    "clear_device_ids",
    "decide",
    "disarm_wrappers",
    "family_of",
    "find_layers",
    "find_modules",
    "follow_layers",
    "has_device_ids",
    "has_forward_hooks",
    "home_device",
    "is_module",
    "layers_among",
    "layers_from_keys",
    "losses",
    "other_notes",
    "parse_target",
    "plain_attributes",
    "prefix_remover",
    "registry",
    "removable_wrappers",
    "renamed_keys",
    "replace_foreign_classes",
    "reversal",
    "running_would_help",
    "state_dict_of",
    "strip_prefixes",
    "training_notes",
    "unwrap",
    "wrapped_child",
    "wrapper_of",
]
