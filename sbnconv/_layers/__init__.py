"""What BatchNorm layers there are, where they are in a model, and how one changes class. No torch."""

from sbnconv._layers.changes import Change, add_missing_defaults, apply_changes, reversal
from sbnconv._layers.families import INPLACE_ABN, Family, family_of
from sbnconv._layers.goals import Goal, LayerPatterns, check_goal, parse_target
from sbnconv._layers.layers import (
    COUNTER,
    ROLES,
    Contents,
    Layer,
    find_layers,
    layers_among,
    layers_from_keys,
)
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
from sbnconv._layers.targets import (
    Kept,
    Usage,
    decide,
    depends_on_input,
    replace_foreign_classes,
    usage_from_names,
)
from sbnconv._layers.wrappers import (
    disarm_wrappers,
    follow_layers,
    home_device,
    prefix_remover,
    release_wrapper,
    removable_wrappers,
    renamed_keys,
    strip_prefixes,
    unwrap,
    wrapper_of,
)
