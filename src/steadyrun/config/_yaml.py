"""Building plain data from PyYAML's events.

PyYAML's constructors are never used, so whatever a program has registered on them has no say.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import yaml

from steadyrun._nested import Tree
from steadyrun.config._limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LARGE, expand
from steadyrun.config._pasting import pasting_hint
from steadyrun.config._scalars import read_key, read_word
from steadyrun.config._tags import untag
from steadyrun.errors import ConfigError

T = TypeVar("T")
Events = Iterator[Any]  # of PyYAML, whose stubs give an `Event` none of its attributes


def parse_yaml(text: str, source: str, word: Callable[[str], object] = read_word) -> object:
    """The one document in `text`. `word` gives the meaning of each unquoted value."""
    return expand(with_events(text, source, lambda e: _Builder(e, source, word).document()), source)


def with_events(text: str, source: str, consume: Callable[[Events], T]) -> T:
    """`consume(events)`, with a syntax error explained."""
    if yaml.__with_libyaml__:
        try:
            return consume(yaml.parse(text, yaml.CBaseLoader))
        except (yaml.YAMLError, UnicodeError):
            pass  # libyaml is ten times faster, but refuses a few things that PyYAML reads
    try:
        return consume(yaml.parse(text, yaml.BaseLoader))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{source}, line {line}: the control character U+{error.character:04X} is not "
            "allowed. Remove it."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{source}, {_explain(error, text)}") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{source}: a \\U escape or a directive is not valid: {error}") from None


def _explain(error: Any, text: str) -> str:
    mark, opened = error.problem_mark, error.context_mark
    cause = error.problem
    if opened is not None and opened.line != mark.line:
        cause += f", {error.context} that starts on line {opened.line + 1}"
    if text[mark.index : mark.index + 1] == "\t":
        cause, repair = "YAML does not allow a tab here", "Use spaces."
    elif "escape" in cause:
        repair = "Put text with backslashes, such as a Windows path, in single quotes."
    elif not (repair := pasting_hint(text, mark.line + 1)):
        repair = "Check the indentation and brackets, and quote text that holds YAML's punctuation."
    return f"line {mark.line + 1}, column {mark.column + 1}: {cause}. {repair}"


class _Builder:
    def __init__(self, events: Events, source: str, word: Callable[[str], object]) -> None:
        self.events = events
        self.source = source
        self.word = word
        self.anchors: dict[str, Any] = {}
        self.values = 0

    def document(self) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self.value(next(self.events), 0)
                if found is None:
                    found = value
                elif value is not None:
                    raise self.error(event, "a second document starts here. Keep one to a file.")
        return found

    def value(self, event: Any, depth: int, *, is_key: bool = False) -> Any:
        self.count(event, 1)
        if depth > MAX_DEPTH:
            raise self.error(event, TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(
                    event,
                    f"*{event.anchor} refers to no anchor that ends before it. Define "
                    f"&{event.anchor} first, or put text that starts with * in quotes.",
                )
            return self.anchors[event.anchor]
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self.mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.children()]
        elif event.style or event.tag not in (None, "!"):
            value = event.value
        else:
            value = read_key(event.value) if is_key else self.word(event.value)
        if event.tag not in (None, "!"):
            try:
                value = untag(event.tag, value)
            except ValueError as error:
                raise self.error(event, str(error)) from None
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def mapping(self, depth: int) -> Tree:
        inherited: Tree = {}
        own: Tree = {}
        lines: dict[object, int] = {}
        for event in self.children():
            if getattr(event, "value", None) == "<<" and not event.style and not event.tag:
                inherited.update(self.merged(next(self.events), depth))
                continue
            key = self.value(event, depth, is_key=True)
            if isinstance(key, dict | list):
                raise self.error(event, "a key is a list or mapping. Put text with {{ in quotes.")
            if str(key).startswith("\xa0") and not getattr(event, "style", None):
                # YAML would take them for part of the key, and put it at the wrong depth.
                raise self.error(event, "the line is indented with no-break spaces. Retype them.")
            if key in own:
                raise self.error(
                    event, f"duplicate key {key!r}, first set on line {lines[key]}. Remove one."
                )
            lines[key] = event.start_mark.line + 1
            own[key] = self.value(next(self.events), depth)
        return inherited | own

    def merged(self, event: object, depth: int) -> Tree:
        value = self.value(event, depth)
        items: Tree = {}
        for mapping in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(mapping, dict):
                raise self.error(event, "<< takes a mapping or a list of them, as in `<<: *base`.")
            self.count(event, len(mapping))
            items.update(mapping)
        return items

    def children(self) -> Events:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def count(self, event: object, values: int) -> None:
        self.values += values
        if self.values > 2 * MAX_VALUES:  # keys are counted here too
            raise self.error(event, TOO_LARGE)

    def error(self, event: Any, cause: str) -> ConfigError:
        return ConfigError(f"{self.source}, line {event.start_mark.line + 1}: {cause}")
