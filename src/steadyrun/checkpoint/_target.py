"""The model that weights are loaded into: what it needs, how they differ, and the copy itself."""

from collections import Counter, OrderedDict
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from steadyrun._nested import same
from steadyrun._tensors import blocks, is_sharded
from steadyrun._wording import abridged
from steadyrun.checkpoint._foreign._nameless import Hints
from steadyrun.checkpoint._foreign._outline import Stored, Weights
from steadyrun.checkpoint._peft import peft_adapter
from steadyrun.checkpoint._source import Source
from steadyrun.checkpoint._transformers import never_saved, pretrained_model, under_own_keys
from steadyrun.checkpoint._wrappers import cleaner
from steadyrun.errors import CheckpointError


class Target:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._state = model.state_dict(keep_vars=True)
        clean = cleaner(model)
        self._live_keys = {clean(key): key for key in self._state}
        self.values = {clean: self._state[key] for clean, key in self._live_keys.items()}
        self._first_keys: dict[int, str] = {}
        self._owners = {
            key: self._first_keys.setdefault(id(value), key) if torch.is_tensor(value) else key
            for key, value in self.values.items()
        }

    def hints(self, optimizer: torch.optim.Optimizer | None, prefix: str) -> Hints:
        """What tells nameless EMA tensors apart."""
        groups = [group["params"] for group in optimizer.param_groups] if optimizer else []
        if any(id(parameter) not in self._first_keys for group in groups for parameter in group):
            raise ValueError("optimizer has parameters that are not the model's.")
        parameters = {k: v for k, v in self.values.items() if isinstance(v, torch.nn.Parameter)}
        return Hints(
            buffers={prefix + key for key in self.values if key not in parameters},
            frozen={prefix + key for key, value in parameters.items() if not value.requires_grad},
            ties={prefix + key: prefix + owner for key, owner in self._owners.items()},
            groups=[[prefix + self._first_keys[id(p)] for p in group] for group in groups],
        )

    def fit(self, weights: Weights, source: Source, *, strict: bool, prefix: str) -> Weights:
        """`weights`, an outline, under the model's keys. Raises unless they can be loaded."""
        weights, needed = self._translate(weights, source)
        matched = sum(key in weights for key in needed)
        filled = {self._owners[key] for key in weights if key in self.values}
        missing = [
            key
            for key in ([] if source.is_partial else needed)
            # BatchNorm itself does without its counter, which old checkpoints lack.
            if self._owners[key] not in filled and not key.endswith("num_batches_tracked")
        ]
        unexpected = [key for key in weights if key not in self.values]
        misshapen = [
            f"{key} is {_describe(value)} there and {_describe(self.values[key])} in the model"
            for key, value in weights.items()
            if key in self.values and not _fits(key, value, self.values[key])
        ]
        if matched and not misshapen and not (strict and (missing or unexpected)):
            return weights
        lines = [f"The weights in {source.path} do not fit the {type(self._model).__name__}."]
        problems = {"missing": missing, "unexpected": unexpected, "misshapen": misshapen}
        for kind, keys in problems.items():
            if keys:
                lines.append(f"  {kind} ({len(keys)}): {abridged(keys, 12)}")
        lines.append(f"The model is unchanged. {self._repair(weights, matched, misshapen, prefix)}")
        raise CheckpointError("\n".join(lines))

    def _translate(self, weights: Weights, source: Source) -> tuple[Weights, list[str]]:
        """Undo the renaming by `save_pretrained`. Also returns the keys that the file needs."""
        adapter = peft_adapter(self._model, self.values)
        if adapter and adapter["problem"] and source.is_adapter:
            raise CheckpointError(
                f"The adapter in {source.path} cannot be copied into the model: "
                f"{adapter['problem']}. Load it with PeftModel.from_pretrained."
            )
        if adapter and adapter["names"]:
            keys = {name: adapter["prefix"] + key for key, name in adapter["names"].items()}
            if source.is_adapter or any(key in keys and key not in self.values for key in weights):
                return {keys.get(key, key): v for key, v in weights.items()}, list(keys.values())
        if (model := pretrained_model(self._model)) is not None:
            needed = [key for key in self.values if key not in never_saved(model)]
            return under_own_keys(weights, model, self.values), needed
        return weights, list(self.values)

    def _repair(self, weights: Weights, matched: int, misshapen: list[str], prefix: str) -> str:
        if extra := _best_prefix(list(weights), self.values, matched):
            return f"The keys match with prefix={prefix + extra!r}."
        if part := _best_prefix(list(self.values), weights, matched):
            return f"The keys match the model's part: pass model.get_submodule({part[:-1]!r})."
        if misshapen:
            return "To keep the rest, load without a model and delete those keys."
        return "To load what matches, pass strict=False." if matched else "No key matches."

    def load(self, weights: Weights, *, strict: bool) -> None:
        chosen = {key: value for key, value in weights.items() if key in self.values}
        for key, tensor in self.values.items():
            if key in chosen and torch.is_tensor(tensor) and tensor.is_meta:
                raise CheckpointError(
                    f"The model's {key} is on the meta device, which holds no values. Call "
                    "model.to_empty(device=...) first."
                )
        firsts: dict[str, str] = {}
        for key, value in chosen.items() if strict else ():
            first = firsts.setdefault(self._owners[key], key)
            other = chosen[first]
            if other is not value and not same(other, value.to(other.dtype), exact=True):
                raise CheckpointError(
                    f"The model ties {key} to {first}, and the stored ones differ. Build it "
                    "without that tie. The model is unchanged."
                )
        state = OrderedDict(
            (self._live_keys[key], _placed(value, self.values[key]))
            for key, value in chosen.items()
        )
        # The keys fit today's layers, which would take them for an old layout without this.
        vars(state).update(getattr(self._state, "__dict__", {}))
        self._model.load_state_dict(state, strict=False)


def _fits(key: str, stored: object, live: object) -> bool:
    if not torch.is_tensor(live) or is_lazy(live) or key.endswith("_extra_state"):
        return True
    return isinstance(stored, Stored) and stored.shape == live.shape


def _describe(value: object) -> str:
    return (
        str(tuple(value.shape)) if isinstance(value, Stored | torch.Tensor) else "no plain tensor"
    )


def _placed(tensor: Any, live: Any) -> object:
    """This rank's share of `tensor`, if the model's is sharded. The ranks exchange nothing."""
    if not is_sharded(live):
        return tensor
    share = torch.empty_like(live, dtype=tensor.dtype, device=live.device_mesh.device_type)
    for block, offset in blocks(share):
        box = (slice(start, start + n) for start, n in zip(offset, block.shape, strict=True))
        if block.numel():
            block.copy_(tensor[tuple(box)])
    return share


def _best_prefix(keys: list[str], known: Weights, to_beat: int) -> str | None:
    """The prefix whose removal turns most of `keys` into `known` ones."""
    counts = Counter(
        key[: dot + 1]
        for key in keys
        for dot, letter in enumerate(key)
        if letter == "." and key[dot + 1 :] in known
    )
    return next((prefix for prefix, count in counts.most_common(1) if count > to_beat), None)
