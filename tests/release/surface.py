"""What callers rely on. `python -m tests.release.surface` adds what is new to `surface.json`."""

import inspect
import json
import re
from inspect import Parameter
from pathlib import Path
from unittest import mock

import typer

import steadyrun
from steadyrun import cli
from steadyrun.timing._deadline import Deadline

DOCS = Path(__file__).parents[2] / "docs"
SNAPSHOT = Path(__file__).with_name("surface.json")
PROTOCOLS = {
    *("__add__", "__call__", "__contains__", "__enter__", "__exit__", "__format__"),
    *("__getitem__", "__iter__", "__len__", "__sub__"),
}
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def promised():
    return json.loads(SNAPSHOT.read_text())


def public_names():
    """The classes and functions, by the names that a user types."""
    found = {}
    for name in steadyrun.__all__:
        if inspect.ismodule(value := getattr(steadyrun, name)):
            found |= {f"sr.{name}.{inner}": getattr(value, inner) for inner in value.__all__}
        else:
            found[f"sr.{name}"] = value
    return found


def current():
    """Each name, flag or variable, and its signature or a description that must stay as it is."""
    found = dict(command_line()) | dict.fromkeys(variables(), "variable")
    found["sr.timing.exit_after().cancel"] = spelled(Deadline.cancel, skip=1)
    for name, member in public_names().items():
        found |= class_(name, member) if inspect.isclass(member) else {name: spelled(member)}
    return found


def class_(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("steadyrun")]
    built_here = any("__init__" in vars(base) for base in ours)
    yield name, spelled(cls.__init__, skip=1) if built_here else "class"
    if issubclass(cls, BaseException):
        yield from ((f"{name} is a {base.__name__}", "base") for base in cls.__mro__[1:-1])
    for base in ours:
        for attribute, value in vars(base).items():
            if attribute in PROTOCOLS or not attribute.startswith("_"):
                member, skip = getattr(cls, attribute), inspect.isfunction(value)
                shape = spelled(member, skip) if callable(member) else "attribute"
                yield f"{name}.{attribute}", shape
        for attribute in re.findall(r"self\.([a-z]\w*)(?::.*)? = ", inspect.getsource(base)):
            if f"`{attribute}`" in cls.__doc__:
                yield f"{name}.{attribute}", "attribute"


def spelled(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def variables():
    """The environment variables that the docs describe and the source spells out."""
    documented = names_in(DOCS.glob("*.md"), r"STEADYRUN_[A-Z_]+")
    source = Path(steadyrun.__file__).parent.rglob("*.py")
    return documented & names_in(source, r'"(STEADYRUN_[A-Z_]+)"')


def names_in(files, pattern):
    return {name for file in files for name in re.findall(pattern, file.read_text("utf-8"))}


def command_line():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        cli.main([])
    group = typer.main.get_command(call.call_args.args[0])
    commands = {f"steadyrun {name}": command for name, command in group.commands.items()}
    for name, command in {"steadyrun": group, **commands}.items():
        needed = []
        for one in command.params:
            if one.param_type_name == "argument":
                default = Parameter.empty if one.required else None
                needed.append(Parameter(one.name, Parameter.POSITIONAL_ONLY, default=default))
                if one.nargs == -1:
                    yield f"{name} {one.name.upper()}", "repeatable"
            else:
                yield from ((f"{name} {flag}", option(one)) for flag in one.opts)
                if one.required:
                    needed.append(Parameter(one.name, Parameter.KEYWORD_ONLY))
        yield name, str(inspect.Signature(sorted(needed, key=lambda one: one.kind)))


def option(one):
    if one.is_flag:
        return "flag"
    default = "" if one.required or one.default is None else f", default {one.default}"
    return f"takes {one.nargs}{', repeatable' * one.multiple}{default}"


def breaks(old, new):
    """Each way in which a caller of the surface `old` fails with `new`."""
    for name, shape in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif shape != new[name] and not accepts_the_same_calls(shape, new[name]):
            yield f"{name} was {shape}, and is {new[name]}"


def accepts_the_same_calls(old, new):
    if not (old.startswith("(") and new.startswith("(")):
        return False
    before, after = (
        list(inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters.values())
        for text in (old, new)
    )
    unmatched = dict(enumerate(after))
    for position, one in enumerate(before):
        matches = (i for i, other in unmatched.items() if serves(other, one, i == position))
        if unmatched.pop(next(matches, None), None) is None:
            return False
    return all(one.default is not one.empty or one.kind in VARIADIC for one in unmatched.values())


def serves(new, old, in_its_place):
    if old.kind in VARIADIC:
        return new.kind == old.kind and (in_its_place or old.kind == old.VAR_KEYWORD)
    return (
        new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)
        and (in_its_place or old.kind == old.KEYWORD_ONLY)
        and (new.name == old.name or old.kind == old.POSITIONAL_ONLY)
        and (old.default is old.empty or repr(new.default) == repr(old.default))
    )


if __name__ == "__main__":
    surface = current()
    if broken := list(breaks(promised(), surface)):
        raise SystemExit("\n".join(broken))
    SNAPSHOT.write_text(json.dumps(surface, indent=0, sort_keys=True) + "\n")
