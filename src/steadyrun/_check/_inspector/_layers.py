"""Where in the modules a value first stops being finite. The hooks only read."""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from steadyrun._check._inspector._values import flaw_in, tensors_in
from steadyrun.checkpoint import cleaner


class Layers:
    """A gradient is watched at each operation, so that the module that spoils it is named, and not
    the one that gets it next. An operation belongs to the innermost module that was running.
    """

    def __init__(self, tracked: dict[str, Any]) -> None:
        self._names: dict[nn.Module, str] = {}
        for root, model in tracked.items():
            if isinstance(model, nn.Module):
                clean = cleaner(model)
                for name, module in model.named_modules():
                    self._names.setdefault(module, f"{root}.{clean(name)}".rstrip("."))
        self._running: list[tuple[nn.Module, str | None]] = []  # each with its input's flaw
        self._order = count()
        self._outputs: dict[tuple[nn.Module, str], dict[str, object]] = {}
        self.backward: dict[str, Any] | None = None
        self._hooks = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ]

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return list(self._outputs.values())

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _enter(self, module: nn.Module, arguments: object) -> None:
        self.watch(arguments)
        self._running.append((module, flaw_in(arguments)))

    def _leave(self, module: nn.Module, _: object, *keywords_and_output: object) -> None:
        if not self._running or self._running[-1][0] is not module:
            return  # it was running before the hooks were there
        *keywords, output = keywords_and_output  # torch leaves out the former after an exception
        order, came_in = next(self._order), self._running.pop()[1]
        self.watch(keywords)
        self._claim(output, module)
        if (value := flaw_in(output)) and (module, value) not in self._outputs:
            facts = {"what": "output", "value": value, "order": order}
            facts["came_in"] = bool(came_in or flaw_in(keywords))
            self._outputs[module, value] = self._named(module) | facts

    def watch(self, value: object) -> None:
        """The operations that have led to `value`, as far as no module has claimed them."""
        self._claim(value, self._running[-1][0] if self._running else None)

    def _claim(self, value: object, module: nn.Module | None) -> None:
        nodes = [tensor.grad_fn for _, tensor in tensors_in(value)]
        while nodes:
            node: Any = nodes.pop()
            # A parameter's own node outlives the step. It computes nothing.
            if node is not None and not hasattr(node, "variable") and __name__ not in node.metadata:
                node.metadata[__name__] = True
                node.register_hook(partial(self._differentiated, module, node.name()))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _differentiated(
        self, module: nn.Module | None, operation: str, results: object, received: object
    ) -> None:
        first = self.backward
        is_open = first is None or (first["name"] is None and module is not None)
        if self._hooks and is_open and (value := flaw_in(results)):
            self.backward = self._named(module) | {
                "what": "gradient",
                "value": first["value"] if first else value,
                "order": next(self._order),
                "came_in": bool(flaw_in(received)),
                "operation": first["operation"] if first else operation,
            }

    def _named(self, module: nn.Module | None) -> dict[str, object]:
        kind = None if module is None else type(module).__name__
        return {"name": kind if module is None else self._names.get(module, kind), "type": kind}
