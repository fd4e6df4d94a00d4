"""What BatchNorm layers there are, where they are in a model, and how one changes class. No torch."""

from sbnconv._layers.changes import Change, apply_changes
from sbnconv._layers.contents import Contents
from sbnconv._layers.families import INPLACE_ABN, Family, Kind, family_of
from sbnconv._layers.layers import ROLES, Layer, find_layers, layers_among, layers_from_keys
from sbnconv._layers.modules import (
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
from sbnconv._layers.patterns import LayerPatterns
from sbnconv._layers.prefixes import prefix_remover, renamed_keys, strip_prefixes
from sbnconv._layers.targets import Goal, Kept, Usage, decide, replace_foreign_classes
from sbnconv._layers.wrappers import (
    DATA_PARALLEL,
    SYNC_DATA_PARALLEL,
    Wrapper,
    clear_device_ids,
    disarm_wrappers,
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
    "Usage",
    "Wrapper",
    "apply_changes",
    "attributes",
    "children",
    "class_name",
    "class_path",
    "clear_device_ids",
    "decide",
    "disarm_wrappers",
    "family_of",
    "find_layers",
    "find_modules",
    "has_device_ids",
    "has_forward_hooks",
    "home_device",
    "is_module",
    "layers_among",
    "layers_from_keys",
    "plain_attributes",
    "prefix_remover",
    "registry",
    "removable_wrappers",
    "renamed_keys",
    "replace_foreign_classes",
    "state_dict_of",
    "strip_prefixes",
    "unwrap",
    "wrapped_child",
    "wrapper_of",
]
