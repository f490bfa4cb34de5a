"""Which parameters train, which of them decay, and at what rate."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from steadyrun._numbers import real_number
from steadyrun.checkpoint import cleaner

Group = dict[str, Any]  # one of `param_groups`


def build_param_groups(
    model: nn.Module,
    weight_decay: float | None = None,
    *,
    lr: float | None = None,
    layer_decay: float | None = None,
    layers: Iterable[nn.Module] | None = None,
) -> list[dict[str, Any]]:
    """Two groups for an optimizer: the parameters without weight decay, then those with it.

    Parameters of fewer than 2 dimensions do not decay, nor do those that the model or one of its
    modules names in `no_weight_decay()` or matches with `no_weight_decay_keywords()`. Frozen ones
    are left out and tied ones appear once. Each group lists its parameters' `"names"`. Where
    `weight_decay` or `lr` is None, the optimizer's own applies.

    `layer_decay` multiplies `lr` once more for each layer on the way down: what the model defines
    after `layers` has the full rate, and what it defines before them the lowest. `layers` is the
    model's largest `ModuleList` or `Sequential` unless given. There are then up to two groups a
    layer, the fastest first; schedule them with `set_lr(..., keep_ratios=True)`.

    >>> model = nn.Sequential(nn.Linear(4, 1), nn.LayerNorm(1))
    >>> [(group["weight_decay"], group["names"]) for group in build_param_groups(model, 0.1)]
    [(0.0, ['0.bias', '1.weight', '1.bias']), (0.1, ['0.weight'])]
    """
    trainable = _trainable(model)
    settings: dict[bool, Group] = {False: {"weight_decay": 0.0}, True: {}}
    if weight_decay is not None:
        settings[True]["weight_decay"] = real_number("weight_decay", weight_decay, 0)
    rate = None if lr is None else real_number("lr", lr, 0)
    if layer_decay is None:
        if layers is not None:
            raise ValueError("layers has no effect without layer_decay. Give both or neither.")
        factor, depths = 1.0, {}
    elif rate is None:
        raise ValueError("layer_decay scales the learning rate, so pass lr as well.")
    else:
        factor, depths = real_number("layer_decay", layer_decay, 0, 1), _depths(model, layers)

    exempt = _exempt(model)
    members: dict[tuple[int, bool], dict[str, nn.Parameter]] = {}
    if layer_decay is None:
        members = {(0, False): {}, (0, True): {}}
    for name, parameter in trainable.items():
        decays = parameter.ndim >= 2 and parameter not in exempt
        members.setdefault((depths.get(parameter, 0), decays), {})[name] = parameter
    top = min((depth for depth, _ in members), default=0)
    return [
        {"params": [*named.values()], "names": [*named], **settings[decays]}
        | ({} if rate is None else {"lr": rate * factor ** (depth - top)})
        for (depth, decays), named in sorted(members.items())
    ]


def describe_parameters(model: nn.Module) -> str:
    """A table of the trainable parameters, with their shapes and totals. Tied ones count once.

    >>> model = nn.Sequential(nn.Embedding(1000, 8).requires_grad_(False), nn.Linear(8, 2))
    >>> print(describe_parameters(model))
    Parameter  Shape   Size
    1.weight   (2, 8)    16
    1.bias     (2,)       2
    18 of 8,018 values are trainable (0.2%)
    """
    trainable = _trainable(model)
    rows = [("Parameter", "Shape", "Size")]
    rows += [(name, str(tuple(p.shape)), f"{p.numel():,}") for name, p in trainable.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}" for a, b, c in rows]
    count = sum(parameter.numel() for parameter in trainable.values())
    total = sum(parameter.numel() for parameter in model.parameters())
    summary = f"{count:,} of {total:,} values are trainable ({count / max(total, 1):.1%})"
    return "\n".join([*lines, summary])


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    clean = cleaner(model)
    return {clean(name): p for name, p in model.named_parameters() if p.requires_grad}


def _exempt(model: nn.Module) -> set[nn.Parameter]:
    """What the model's modules ask to spare. Each gives names as seen from itself."""
    exempt = set()
    for module in model.modules():
        names, keywords = _ask(module, "no_weight_decay"), _ask(module, "no_weight_decay_keywords")
        if not names and not keywords:
            continue
        clean = cleaner(module)
        for live_name, parameter in module.named_parameters(remove_duplicate=False):
            name = clean(live_name)
            named = any(f"{name}.".startswith(f"{spared}.") for spared in names)
            if named or any(keyword in name for keyword in keywords):
                exempt.add(parameter)
    return exempt


def _ask(module: nn.Module, method: str) -> list[str]:
    answer = getattr(module, method, ())
    answer = (answer() if callable(answer) else answer) or ()
    return [answer] if isinstance(answer, str) else list(answer)


def _depths(model: nn.Module, layers: Iterable[nn.Module] | None) -> dict[nn.Parameter, int]:
    """How many layers below the output each parameter is."""
    if layers is None:
        stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        layers = max(stacks, key=lambda m: sum(p.numel() for p in m.parameters()), default=[])
    blocks = [own for layer in layers if (own := list(layer.parameters()))]
    known = {p: len(blocks) - index for index, own in enumerate(blocks) for p in own}
    if not known or not known.keys() <= set(model.parameters()):
        raise ValueError(
            "layer_decay needs the model's layers. Pass layers=[...]: modules of this model that "
            "have parameters, from input to output."
        )
    depths, depth, unseen = {}, len(blocks) + 1, len(known)
    for parameter in model.parameters():
        depth = known.get(parameter, depth if unseen else 0)
        unseen -= parameter in known
        depths[parameter] = depth
    return depths
