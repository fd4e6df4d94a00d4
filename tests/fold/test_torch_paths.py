"""`sbnconv.fold` on code whose data flow, or whose untaken paths, may require a layer to stay."""

import functools
import itertools
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import sbnconv
from tests.fold.torch_models import Net, conv, fold, images, seasoned


def also_raw(m, x, _):
    y = m.conv(x)
    return m.bn(y) + y


def changed_in_place(m, x, _):
    y = m.conv(x)
    y[:, 0] = 0
    return m.bn(y)


def input_changed_in_place(m, x, _):
    y = m.bn(x)
    x.relu_()
    return m.conv(y) + x


def stored(m, x, _):
    m.features = m.conv(x)
    return m.bn(m.features)


@torch.jit.script
def scripted_sum(a, b):
    return a + b


def read_by_torchscript(m, x, _):
    y = m.conv(x)
    return scripted_sum(m.bn(y), y)


def skipped(m, x, flag):
    y = m.conv(x)
    if not flag:
        y = m.bn(y)
    return y


def raw_on_request(m, x, flag):
    y = m.conv(x)
    z = m.bn(y).relu()
    if flag:
        return z, y
    return z


def early_return(m, x, flag):
    if flag:
        return m.conv(x)
    return m.bn(m.conv(x))


def another_source(m, x, flag):
    if flag:  # noqa: SIM108
        x = m.other(x)
    else:
        x = m.conv(x)
    return m.bn(x)


def by_alias(m, x, flag):
    first = m.other if flag else m.conv
    return m.bn(first(x))


def cut_short(m, x, flag):
    for index, layer in enumerate([m.conv, m.bn]):
        x = layer(x)
        if flag and index == 0:
            break
    return x


def from_a_list(m, x, flag):
    steps = []
    steps.append(m.conv(x))
    steps.append(m.bn(steps[0]))
    return steps[0] if flag else steps[1]


def from_a_dict(m, x, flag):
    y = m.conv(x)
    results = {True: y, False: m.bn(y)}
    return results[flag]


def by_size(m, x, _):
    y = m.conv(x)
    return m.bn(y) if x.shape[-1] < 20 else y


def by_value(m, x, _):
    y = m.bn(m.conv(x))
    if x.min() > 50:
        y = y + m.bn(x)
    return y


def by_a_computed_key(m, x, _):
    y = m.conv(x)
    return [m.bn(y), y][int(x.min() > 50)]


def by_get(m, x, flag):
    y = m.conv(x)
    results = {True: y, False: m.bn(y)}
    return results.get(flag)


def from_a_helper(m, x, flag):
    def stages():
        y = m.conv(x)
        return m.bn(y), y

    return stages()[flag]


def from_an_object(m, x, flag):
    held = types.SimpleNamespace(raw=m.conv(x))
    result = m.bn(held.raw)
    return held.raw if flag else result


def after_an_exception(m, x, flag):
    try:
        assert not flag
        return m.bn(m.conv(x))
    except AssertionError:
        return m.conv(x)


def through_a_function(m, x, flag):
    y = m.bn(m.conv(x))
    if flag:
        return also_raw(m, x, flag)
    return y


def merged(m, x, flag):
    if not flag:
        x = m.conv(x)
    return m.bn(x)


def in_an_expression(m, x, flag):
    y = x if flag else m.conv(x)
    return m.bn(y)


def read_by_a_closure(m, x, flag):
    y = m.conv(x)
    z = m.bn(y)
    return next(y for _ in range(1)) if flag else z


TRAPS = {
    "a choice of argument": lambda m, x, flag: m.bn(m.conv(x) if not flag else x),
    "the convolution runs twice": lambda m, x, _: m.bn(m.conv(x)) + m.conv(x),
    "the layer runs twice": lambda m, x, _: m.bn(m.conv(x)) + m.bn(x),
    "one after the other": lambda m, x, _: m.bn(m.conv(m.conv(x))),
    "its weight is read": lambda m, x, _: m.bn(m.conv(x)) * m.conv.weight.sum(),
    "its weight is used": lambda m, x, _: m.bn(m.conv(x)) + functional.conv2d(x, m.conv.weight),
    "its statistics are read": lambda m, x, _: m.bn(m.conv(x)) + m.bn.running_mean.sum(),
    "an attribute is read": lambda m, x, _: m.bn(m.conv(x)) * m.bn.num_features,
    "all parameters are read": lambda m, x, _: m.bn(m.conv(x)) + sum(p.sum() for p in m.parameters()),
    "forward is called": lambda m, x, _: m.bn(m.conv(x)) + m.conv.forward(x),
    "an attribute may be read": lambda m, x, flag: m.bn(m.conv(x)) * (m.bn.eps if flag else 1),
    "a keyword": lambda m, x, _: m.bn(input=m.conv(x)),
    "one line": lambda m, x, flag: m.bn(x) + m.conv(x) if flag else m.bn(m.conv(x)),
    "dropout on request": lambda m, x, flag: m.bn(functional.dropout(m.conv(x), 1.0, flag)),
    "some children": lambda m, x, flag: nn.Sequential(*list(m.children())[: 2 - flag])(x),
    "a name": lambda m, x, flag: m.bn(getattr(m, ["conv", "other"][flag])(x)),
    **{
        each.__name__: each
        for each in (
            *(also_raw, changed_in_place, input_changed_in_place, stored, read_by_torchscript, skipped),
            *(raw_on_request, early_return, another_source, by_alias, cut_short, from_a_list, from_a_dict),
            *(by_size, by_value, by_a_computed_key, by_get, from_a_helper, from_an_object),
            *(after_an_exception, through_a_function, merged, in_an_expression, read_by_a_closure),
        )
    },
}


@pytest.mark.parametrize("name", TRAPS)
def test_traps(name):
    calls = (images(), True), (images(24),), (images() + 60,)
    fold(Net(TRAPS[name]), images(), *calls, kept=["bn"])


class Callback:
    def __call__(self, y):
        return y


@pytest.mark.parametrize(
    "first", [lambda y: y, Callback(), torch.clone, functools.partial(torch.clone), nn.Identity()]
)
def test_a_callback_may_read_the_raw_result(first):
    model = Net(lambda m, x, function: m.bn(function(m.conv(x))))
    with pytest.warns(UserWarning, match="bn"):
        folded = sbnconv.fold(seasoned(model), (images(), first))
    torch.testing.assert_close(folded(images(), torch.relu), model.eval()(images(), torch.relu))


def nested_setting(m, x, _):
    y = m.conv(x)
    if not m.settings.raw:
        y = m.bn(y)
    return y


def cut_by_a_setting(m, x, _):
    for layer in m.steps[: m.depth]:
        x = layer(x)
    return x


@pytest.mark.parametrize(
    "forward",
    [
        nested_setting,
        cut_by_a_setting,
        lambda m, x, _: m.conv(x) if m.mode == "raw" else m.bn(m.conv(x)),
        lambda m, x, _: functools.reduce(call, itertools.islice(m.steps, m.depth), x),
    ],
)
def test_settings_that_are_changed_after_folding(forward):
    model = Net(forward)
    model.steps, model.settings = [model.conv, model.bn], types.SimpleNamespace(raw=False)
    model.mode, model.depth = "normalised", 2
    folded = fold(model, images(), kept=["bn"])
    for each in (model, folded):
        each.settings.raw, each.mode, each.depth = True, "raw", 1
    torch.testing.assert_close(folded(images()), model(images()))


def call(x, layer):
    return layer(x)


class InTwoHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.head = nn.BatchNorm2d(4), conv()

    def forward_features(self, x):
        return self.bn(x)

    def forward(self, x):
        return self.head(self.forward_features(x))


def test_a_method_that_ran_still_gives_its_own_result():
    model = InTwoHalves()
    folded = fold(model, images(), kept=["bn"])
    torch.testing.assert_close(folded.forward_features(images()), model.forward_features(images()))


def by_index(m, x, _):
    for index in range(len(m.convs)):
        x = m.norms[index](m.convs[index](x)).relu()
    return x


def zipped(m, x, _):
    for layer, norm in zip(m.convs, m.norms):  # noqa: B905
        x = norm(layer(x)).relu()
    return x


def shifted(m, x, flag):
    return [m.norms[index - flag](m.convs[index](x)) for index in range(2)]


@pytest.mark.parametrize(
    ("forward", "kept"), [(by_index, []), (zipped, []), (shifted, ["norms.0", "norms.1"])]
)
def test_two_lists_that_run_in_step(forward, kept):
    lists = {"convs": [conv(), conv()], "norms": [nn.BatchNorm2d(4), nn.BatchNorm2d(4)]}
    model = Net(forward, bn=None, **{name: nn.ModuleList(each) for name, each in lists.items()})
    fold(model, images(), (images(), True), kept=kept)


def whole_stages(m, x, flag):
    for settings, stage in zip([{"runs": not flag}], m.stages, strict=True):
        if settings["runs"]:
            x = stage(x)
    return x


def inside_a_stage(m, x, flag):
    for stage in m.stages:
        x = stage[0](x) if flag else stage(x)
    return x


def inside_by_comprehension(m, x, flag):
    return [stage[0](x) for stage in m.stages] if flag else m.stages[0](x)


@pytest.mark.parametrize("forward", [whole_stages, inside_a_stage, inside_by_comprehension])
def test_a_list_of_blocks(forward):
    model = Net(forward, bn=None, stages=nn.ModuleList([nn.Sequential(conv(), nn.BatchNorm2d(4))]))
    fold(model, images(), (images(), True), kept=[] if forward is whole_stages else ["stages.0.1"])


def test_a_loop_that_an_argument_may_cut_short():
    def forward(m, x, flag):
        for layer in itertools.islice(m.block, 2 - flag):
            x = layer(x)
        return x

    model = Net(forward, block=nn.Sequential(conv(), nn.BatchNorm2d(4)))
    fold(model, images(), (images(), True), kept=["bn", "block.1"])


def test_a_stored_forward():
    def forward(m, x, flag):
        if flag:
            return m.raw(x)
        return m.bn(m.conv(x))

    model = Net(forward)
    model.raw = model.conv.forward
    fold(model, images(), (images(), True), kept=["bn"])


def branch_after(m, x, flag):
    y = m.conv(x)
    z = m.bn(y)
    if z.mean() > 0 and not flag:
        return m.other(z)
    return -z


def branch_before(m, x, flag):
    assert x.dim() == 4
    if flag:
        return x
    if x.shape[-1] > 20:
        x = m.other(x)
    x = m.conv(x)
    return m.bn(x).relu_()


def inside_a_branch(m, x, flag):
    if not flag:
        x = m.bn(m.conv(x))
    return x


def if_it_has_a_layer(m, x, _):
    x = m.conv(x * 2)
    if m.bn is not None:
        x = m.bn(x)
    return x


HARMLESS = {
    "both run twice": lambda m, x, _: m.bn(m.conv(m.bn(m.conv(x)).relu())),
    "one layer after two convolutions": lambda m, x, _: m.bn(m.conv(x)) * m.bn(m.other(x)),
    "forwards into two": lambda m, x, _: m.conv(y := m.bn(x)) * m.other(y),
    "each of a list": lambda m, x, _: [m.bn(m.conv(part)) for part in x.chunk(2, dim=2)],
    "only types are read": lambda m, x, _: m.bn(m.conv(x.to(m.conv.weight.dtype))) * m.conv.out_channels,
    **{each.__name__: each for each in (branch_after, branch_before, inside_a_branch, if_it_has_a_layer)},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code(name):
    fold(Net(HARMLESS[name]), images(), (images(), True), (images(24),))


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first = conv(), nn.BatchNorm2d(4)
        self.conv, self.domains = conv(), nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4)])
        self.body = nn.Sequential(conv(), nn.BatchNorm2d(4))
        self.tail = nn.Sequential(conv(), nn.BatchNorm2d(4))
        self.last, self.norm = conv(), nn.BatchNorm2d(4)

    def forward(self, x, domain=0, depth=2):
        x = self.conv(self.first(self.stem(x)).relu())
        x = self.body[:depth](self.domains[domain](x).relu()).relu()
        x = self.tail(x.flip(3)) if domain else self.tail(x)
        return self.norm(self.last(x))

    def embed(self, x):
        return self.last(x)


def test_layers_that_arguments_or_other_methods_can_part():
    model = Choosing()
    folded = fold(model, images(), (images(), 1, 1), kept=["domains.0", "domains.1", "body.1", "norm"])
    torch.testing.assert_close(folded.embed(images()), model.embed(images()))


def side_by_side(m, x):
    x = m.conv(x)
    x = torch.relu(m.bn(x))
    return m.other(m.bn(m.conv(x)))


def initialise(m, x):
    m.conv.weight.data.mul_(1)


def stops_in_a_loop(m, x):
    for index, layer in enumerate(m.steps):
        x = layer(x)
        if index == 0:
            break
    return x


def stops_among_its_children(m, x, last="conv"):
    for name, layer in m.named_children():
        x = layer(x)
        if name == last:
            return x
    return None


def over_other_names(m, x):
    for name in ("other", "other"):
        x = getattr(m, name)(x)
    return x


METHODS = {
    "uses the weight": (lambda m, x: functional.conv_transpose2d(x, m.conv.weight), ["bn"]),
    "reads the raw result": (lambda m, x: (y := m.conv(x), m.bn(y)), ["bn"]),
    "has a step between": (lambda m, x: m.bn(m.conv(x).relu()), ["bn"]),
    "takes a slice": (lambda m, x: m.steps[:1][0](x), ["bn"]),
    "calls them side by side": (side_by_side, []),
    "looks up any name": (lambda m, x: getattr(m, "con" + "v" * (x.dim() // 4))(x), ["bn"]),
    "stops in a loop": (stops_in_a_loop, ["bn"]),
    "stops among its children": (stops_among_its_children, ["bn"]),
    "has a comprehension": (lambda m, x: [layer(x) for layer in m.steps], ["bn"]),
    "loops over other names": (over_other_names, []),
    "only initialises": (initialise, []),
}


@pytest.mark.parametrize("name", METHODS)
def test_methods_that_did_not_run(name):
    method, kept = METHODS[name]
    model = type("WithMethod", (Net,), {"method": method})(lambda m, x, _: m.bn(m.conv(x)))
    model.steps = [model.conv, model.bn]
    folded = fold(model, images(), kept=kept)
    torch.testing.assert_close(folded.method(images()), model.method(images()))


def test_code_without_a_source_file():
    scope = {}
    exec(
        "def safe(m, x, flag):\n y = m.bn(m.conv(x))\n return y if flag else -y\n"
        "def unsafe(m, x, flag):\n y = m.conv(x)\n return y if flag else m.bn(y)",
        scope,
    )
    fold(Net(scope["safe"]), images(), (images(), True))
    fold(Net(scope["unsafe"]), images(), (images(), True), kept=["bn"])
