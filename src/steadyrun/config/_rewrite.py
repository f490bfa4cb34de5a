"""Copying a YAML file with some values changed and every other character kept.

A round trip through a YAML library would also change indentation, `null` and number formats.
"""

from __future__ import annotations

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from steadyrun._nested import Tree, same
from steadyrun.config._files import base_keys, base_names, parse_text, read_text, with_bases
from steadyrun.config._overrides import Overrides, apply_overrides
from steadyrun.config._save import dump, inline, require_yaml
from steadyrun.config._scalars import read_key
from steadyrun.config._yaml import Events, with_events
from steadyrun.errors import ConfigError
from steadyrun.paths import atomic_write

_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")


def rewrite(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    overrides: Overrides,
) -> None:
    """Copies a YAML file with `overrides` applied, keeping its comments, order and layout.

    `load(target)` then equals `load(source, overrides)`. The two paths may be the same.

    >>> _ = Path("a.yaml").write_text("optim:\\n  lr: 0.1  # tuned\\n")
    >>> rewrite("a.yaml", "b.yaml", ["optim.lr=0.2", "+optim.nesterov=true"])
    >>> print(Path("b.yaml").read_text(), end="")
    optim:
      lr: 0.2  # tuned
      nesterov: true
    """
    source, target = Path(os.path.expanduser(source)), Path(os.path.expanduser(target))
    require_yaml(source)
    require_yaml(target)
    text = read_text(source)
    own = parse_text(text, source)
    before = with_bases(own, source)
    after = apply_overrides(before, overrides)
    wanted = _not_inherited(after, before, own)
    bases = {key: own[key] for key in base_keys(own)}
    wanted |= {key: _rebased(value, source, target) for key, value in bases.items()}
    # One edit at a time: editing an anchor also changes its aliases, which later edits put back.
    seen = set()
    try:
        while not same(own, wanted, exact=True) and text not in seen:
            seen.add(text)
            text = _Editor(text).edited(own, wanted)
            own = parse_text(text, target)
        faithful = same(with_bases(own | bases, source), after, exact=True)
    except ConfigError:
        faithful = False
    if not faithful:
        raise ConfigError(
            f"{source}: these overrides remove an anchor that is in use, or a key that `_base_` "
            "supplies, so the file cannot be edited in place. Use save(load(source, overrides), "
            "target), which drops the comments."
        )
    atomic_write(target, text.encode())


def _not_inherited(after: Tree, before: Tree, own: Tree) -> Tree:
    """What the file itself must hold: its own keys, and those of its bases that changed."""
    wanted = {}
    for key, value in after.items():
        if key in own or key not in before or not same(value, before[key], exact=True):
            nested = isinstance(value, dict) and isinstance(before.get(key), dict)
            wanted[key] = _not_inherited(value, before[key], own.get(key, {})) if nested else value
    return wanted


def _rebased(value: object, source: Path, target: Path) -> object:
    """`_base_` as the target must spell it, to reach the same files from its own folder."""
    old, new = source.parent.resolve(), target.parent.resolve()
    if old == new or value is None:
        return value
    names = [
        name
        if os.path.isabs(os.path.expanduser(name))
        else Path(os.path.relpath((old / name).resolve(), new)).as_posix()
        for name in base_names(value, str(source))
    ]
    return names if isinstance(value, list) else names[0]


@dataclass
class _Node:
    """Where a value is in the text."""

    event: Any
    start: int
    end: int
    key_end: int | None = None
    first_child: int = 0
    children: dict[Hashable, _Node] = field(default_factory=dict)


class _Editor:
    def __init__(self, text: str) -> None:
        self.text = text
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.line_starts = [0, *(match.end() for match in _LINE_BREAK.finditer(text)), len(text)]

    def edited(self, old: Tree, new: Tree) -> str:
        """The text with its first difference from `new` mended."""
        root = with_events(self.text, "", self.root)
        if root is None:
            ended = not self.text or self.text.endswith("\n")
            return self.text + ("" if ended else self.newline) + self.block(new, 0) + self.newline
        return self.mend(root, old, new)

    def root(self, events: Events) -> _Node | None:
        starts = (event for event in events if isinstance(event, yaml.MappingStartEvent))
        return next((self.node(event, events) for event in starts), None)

    def node(self, event: Any, events: Events) -> _Node:
        node = _Node(event, self.index(event.start_mark), self.index(event.end_mark))
        if not isinstance(event, yaml.CollectionStartEvent):
            # A block scalar's span runs on over the line breaks after it.
            node.end = node.start + len(self.text[node.start : node.end].rstrip(" \r\n"))
            return node
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            key: Hashable = len(node.children)
            child = self.node(inner, events)
            node.first_child = node.first_child if node.children else child.start
            if isinstance(event, yaml.MappingStartEvent):
                key = getattr(inner, "value", None)
                key = key if key is None or inner.style or inner.tag else read_key(key)
                key_end, child = child.end, self.node(next(events), events)
                child.key_end = key_end
            node.children[key], node.end = child, child.end
        if event.flow_style:
            node.end = self.index(inner.end_mark)
        return node

    def index(self, mark: Any) -> int:
        return int(self.line_starts[mark.line] + mark.column)

    def mend(self, node: _Node, old: Any, new: Any) -> str:
        tag = getattr(node.event, "tag", None) or ""
        if not node.children or type(old) is not type(new) or "/object/" in tag:
            return self.replace(node, new)
        is_list = isinstance(new, list)
        old_items, new_items = (dict(enumerate(v)) if is_list else v for v in (old, new))
        if not old_items.keys() <= new_items.keys():
            return self.replace(node, new)
        for key, value in new_items.items():
            if key in old_items and same(old_items[key], value, exact=True):
                continue
            if key in node.children:
                return self.mend(node.children[key], old_items[key], value)
            return self.append(node, [value] if is_list else {key: value})
        return self.text

    def replace(self, node: _Node, value: object) -> str:
        written = inline(value)
        if node.event.anchor and not isinstance(node.event, yaml.AliasEvent):
            written = f"&{node.event.anchor} {written}"
        start = node.start
        if node.key_end is not None and _LINE_BREAK.search(gap := self.text[node.key_end : start]):
            # A block moves up beside its key, and so do the comments between them.
            comment = gap.partition(":")[2].rstrip()
            start, written = node.key_end, f": {written}{comment}"
        elif start == node.end and start and self.text[start - 1] != " ":
            written = " " + written
        return self.text[:start] + written + self.text[node.end :]

    def append(self, node: _Node, item: object) -> str:
        if node.event.flow_style:
            at = max(child.end for child in node.children.values())
            return f"{self.text[:at]}, {inline(item)[1:-1]}{self.text[at:]}"
        first = node.first_child
        if isinstance(item, list):
            first = self.text.rindex("-", 0, first)
        indent = first - max(start for start in self.line_starts if start <= first)
        line_end = _LINE_BREAK.search(self.text, node.end)
        at = line_end.start() if line_end else len(self.text)
        return self.text[:at] + self.newline + self.block(item, indent) + self.text[at:]

    def block(self, item: object, indent: int) -> str:
        return self.newline.join(" " * indent + line for line in dump(item).splitlines())
