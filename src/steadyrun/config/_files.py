"""Reading YAML, JSON and TOML files, however they were saved."""

from __future__ import annotations

import codecs
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadyrun._nested import Tree, map_atoms
from steadyrun._wording import did_you_mean
from steadyrun.config._limits import MAX_BYTES, MAX_FILES, TOO_DEEP, expand
from steadyrun.config._pasting import pasting_hint
from steadyrun.config._plain import plain
from steadyrun.config._scalars import BASE_KEYS, Verbatim, read_word
from steadyrun.config._trees import merge
from steadyrun.errors import ConfigError

# UTF-32 comes first, as its mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_file(path: Path, word: Callable[[str], object] = read_word) -> Tree:
    """A file's plain data, with no includes and no interpolation."""
    return unmark(parse_text(read_text(path), path, word))


def unmark(tree: Tree) -> Tree:
    """`tree` with ordinary text in place of `Verbatim`."""
    return map_atoms(tree, lambda atom: str(atom) if type(atom) is Verbatim else atom)


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        near = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
        raise ConfigError(f"{path}: no such file.{near or ' Check the path.'}") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be read as a config file: {cause}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path}: larger than the limit of {MAX_BYTES:,} bytes. Is it a config file?"
        )
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        text = data[: error.start].decode(encoding, "replace") + "\0"
    if "\0" in text:  # as all over UTF-16 that has no mark
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(
            f"{path}, line {line}: this is not {encoding.upper()}, so the file is in a legacy "
            "encoding, lacks a byte-order mark or is not text. Save it as UTF-8."
        )
    return text


def is_read_as_yaml(path: Path) -> bool:
    return path.suffix.lower() not in (".json", ".toml")


def parse_text(text: str, path: Path, word: Callable[[str], object] = read_word) -> Tree:
    """The settings in `text`, in the format that the name of `path` implies.

    `word` gives the meaning of each unquoted value in YAML.
    """
    if not text.strip():
        return {}
    if is_read_as_yaml(path):
        from steadyrun.config._yaml import parse_yaml

        tree = parse_yaml(text, str(path), word)
    else:
        try:
            tree = _json(text, path) if path.suffix.lower() == ".json" else _toml(text, path)
        except RecursionError:
            raise ConfigError(f"{path}: {TOO_DEEP}") from None
        except ConfigError:
            raise
        except ValueError as error:
            raise ConfigError(f"{path}: {_explain(error, text, path.suffix[1:].upper())}") from None
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        found = "a list" if isinstance(tree, list) else f"the single value {str(tree)[:40]!r}"
        raise ConfigError(
            f"{path}, line 1: holds {found}, not settings. Write `key: value`, with the space."
        )
    return tree


def _explain(error: ValueError, text: str, language: str) -> str:
    line = re.search(r"line (\d+)", str(error))
    repair = pasting_hint(text, int(line[1])) if line else ""
    if not repair and language == "JSON":
        repair = "JSON needs double quotes, and allows no comments and no comma after a last item."
    return f"not valid {language}: {error}. {repair}".rstrip()


def _json(text: str, path: Path) -> object:
    import json

    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, object]:
        items = {}
        for key, value in pairs:
            if key in items:
                raise ConfigError(
                    f"{path}{_duplicate_line(text)}: duplicate key {key!r}. Remove one."
                )
            items[key] = value
        return items

    return expand(json.loads(text, object_pairs_hook=refuse_duplicates), str(path))


def _duplicate_line(text: str) -> str:
    """json does not say where a key is, but JSON is very nearly YAML, whose reader does."""
    from steadyrun.config._yaml import parse_yaml

    try:
        parse_yaml(text.replace("\t", " "), "")
    except ConfigError as error:
        return str(error).partition(":")[0]
    return ""


def _toml(text: str, path: Path) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return plain(expand(tomllib.loads(re.sub("\r\n?", "\n", text)), str(path)))


def with_bases(tree: Tree, path: Path | None) -> Tree:
    """`tree`, which was read from `path`, laid over the files that its `_base_` names."""
    files = 0

    def include(tree: Tree, chain: list[Path]) -> Tree:
        nonlocal files
        source = str(chain[-1]) if chain else "The config"
        keys = base_keys(tree)
        if not keys:
            return tree
        merged: Tree = {}
        for name in (name for key in keys for name in base_names(tree[key], source)):
            base = (chain[-1].parent if chain else Path()) / os.path.expanduser(name)
            if (files := files + 1) > MAX_FILES:
                raise ConfigError(f"{source}: includes more than the limit of {MAX_FILES} files.")
            try:
                included = parse_text(read_text(base), base)
            except ConfigError as error:
                raise ConfigError(f"{error} (It is a `_base_` of {source}.)") from None
            if base.resolve() in map(Path.resolve, chain):
                cycle = " -> ".join(map(str, [*chain, base]))
                raise ConfigError(f"{source}: `_base_` makes a cycle, {cycle}. Remove one link.")
            merged = expand(merge(merged, include(included, [*chain, base])), source)
        return merge(merged, {key: value for key, value in tree.items() if key not in keys})

    return include(tree, [path] if path else [])


def base_keys(tree: Tree) -> list[str]:
    return [key for key in tree if type(key) is str and key in BASE_KEYS]


def base_names(value: Any, source: str) -> list[str]:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ConfigError(f"{source}: `_base_` takes a file name or a list of them, not {value!r}.")
    return names
