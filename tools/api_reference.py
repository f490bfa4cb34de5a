"""`python -m tools.api_reference` writes docs/api.md from the docstrings of every public name."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import steadyrun

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """\
# API reference

Every public name, after `import steadyrun as sr`. Anything that is not here may change.
The examples leave out the prefix: `cosine_lr` is `sr.optim.cosine_lr`.
`python -m tools.api_reference` writes this page from the docstrings."""
LINE_LENGTH = 96


def public_names() -> dict[ModuleType, dict[str, Any]]:
    """Each public module's classes and functions, by the names that a user types."""
    top = {name: getattr(steadyrun, name) for name in steadyrun.__all__}
    found = {steadyrun: {f"sr.{n}": v for n, v in top.items() if not inspect.ismodule(v)}}
    for prefix, module in top.items():
        if inspect.ismodule(module):
            found[module] = {f"sr.{prefix}.{n}": getattr(module, n) for n in module.__all__}
    return found


def render() -> str:
    modules = public_names()
    index = ["| Module | Holds |", "|---|---|"]
    sections = []
    for module, members in modules.items():
        links = ", ".join(f"[{name.rpartition('.')[2]}](#{anchor(name)})" for name in members)
        index.append(f"| [{module.__name__}](#{anchor(module.__name__)}) | {links} |")
        sections += [f"## {module.__name__}", prose(module)]
        for name, member in members.items():
            sections += entry(name, member, level=3)
    return "\n\n".join([HEAD, "\n".join(index), *sections]) + "\n"


def anchor(heading: str) -> str:
    return heading.lower().replace(".", "")


def entry(name: str, member: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if not isinstance(member, property):
        yield f"```py\n{signature(name, member)}\n```"
    yield prose(member)
    if inspect.isclass(member):
        for attribute, value in vars(member).items():
            value = getattr(value, "__func__", value)
            described = isinstance(value, property) or inspect.isfunction(value)
            if described and value.__doc__ and not attribute.startswith("_"):
                yield from entry(f"{member.__name__}.{attribute}", value, level + 1)


def signature(name: str, member: Any) -> str:
    """As the source spells it: `inspect.signature` prints types differently on each Python."""
    if inspect.isclass(member):
        if not inspect.isfunction(vars(member).get("__init__")):
            bases = ", ".join(map(ast.unparse, definition(member).bases))
            return f"class {name}({bases.replace('_ConcretePath', 'pathlib.Path')})"
        node, returns = definition(member.__init__), ""
    else:
        node = definition(member)
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        if any("contextmanager" in ast.unparse(each) for each in node.decorator_list):
            returns = returns.replace("Iterator", "ContextManager", 1)
    parameters = list(split_at_commas(re.sub(r"^self\b(, /)?(, )?", "", ast.unparse(node.args))))
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {p}," for p in parameters), f"){returns}"])


def split_at_commas(arguments: str) -> Iterator[str]:
    depth, current = 0, ""
    for token in re.findall(r"'[^']*'|, |.", arguments):
        depth += (token in "([{") - (token in ")]}")
        if token == ", " and not depth:
            yield current
            current = ""
        else:
            current += " = " if token == "=" and not depth and ": " in current else token
    if current:
        yield current


def definition(member: Any) -> Any:
    """The syntax tree of a class or function; of an overloaded one, the implementation."""
    member = inspect.unwrap(member)
    node = parsed(inspect.getsourcefile(member))
    for part in member.__qualname__.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == part][-1]
    return node


@functools.cache
def parsed(file: str) -> ast.Module:
    return ast.parse(Path(file).read_text(encoding="utf-8"))


def prose(member: Any) -> str:
    """The docstring as Markdown, with its examples fenced."""
    text = re.sub(r" *# doctest:.*", "", inspect.cleandoc(member.__doc__))
    text = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
    return text.replace("<BLANKLINE>", "")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
