"""Whether the rest of a `with Run(...)` block can still enter a loop, read from its source.

The code after a script's last loop may upload or overwrite a model, so a check must not run it.
The code between two phases has to run. Only the source tells them apart beforehand.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any

from steadyrun._check._probe._variables import callers, is_users

_LOOP_CALLS = {"steps", "epochs", "enumerate"}
_TRAINER_CALLS = {("lightning", "fit"), ("transformers", "train")}  # each is a whole loop
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_REPEATS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


class Lookahead:
    def __init__(self) -> None:
        """Make this while the block is being entered."""
        self._entered = {frame: frame.f_lineno for frame in users_frames()}

    def sees_another_loop(self) -> bool:
        """After the statements that are running now."""
        return any(self._may_loop(frame, is_running=True) for frame in self._frames())

    def call_at_the_end(self, action: Callable[[], object]) -> None:
        """Follow the script line by line, and act before the first from which no loop follows."""

        def on_event(frame: FrameType, event: str, _: object) -> object:
            outer = self._frames()[1:]
            here = event == "line" and self._may_loop(frame, is_running=False)
            later = any(self._may_loop(caller, is_running=True) for caller in outer)
            if event in ("line", "return") and not (here or later):
                action()
            return on_event

        for frame in self._frames():
            frame.f_trace = on_event
        sys.settrace(lambda *_: None)

    def stop(self) -> None:
        sys.settrace(None)

    def _frames(self) -> list[FrameType]:
        """From the innermost to the one that holds the block."""
        frames = list(users_frames())
        holder = next((i for i, frame in enumerate(frames) if frame in self._entered), len(frames))
        return frames[: holder + 1]

    def _may_loop(self, frame: FrameType, *, is_running: bool) -> bool:
        line, entered = frame.f_lineno, self._entered.get(frame)
        return _may_loop(frame.f_code.co_filename, line, entered, is_running)


def users_frames() -> Iterator[FrameType]:
    return (f for f in callers(inspect.currentframe()) if is_users(f.f_globals.get("__name__")))


@cache
def _may_loop(file: str, line: int, entered: int | None, is_running: bool) -> bool:
    around: list[Any] = [_tree(file)]  # outermost first
    around += [n for n in ast.walk(around[0]) if _first(n) <= line <= getattr(n, "end_lineno", 0)]
    block = [n for n in around if isinstance(n, ast.With) and _first(n) <= (entered or 0)]
    scope = max(
        i for i, n in enumerate(around) if isinstance(n, (ast.Module, *_FUNCTIONS)) or n in block
    )
    inner = around[scope + 1 :]
    if is_running:  # a `for` that begins here is the loop itself
        repeats = [n for n in inner if isinstance(n, _REPEATS)]
        repeats = [n for n in repeats if not isinstance(n, ast.For) or n.body[0].lineno <= line]
        statements = [n for n in inner if isinstance(n, ast.stmt)]
        line = (statements[-1].end_lineno or line) + 1 if statements else line + 1
    else:
        repeats = [n for n in inner if isinstance(n, _REPEATS)]
    start = min([line, *(n.lineno for n in repeats)])
    looping = _looping_names()
    return any(_name(n) in looping for n in ast.walk(around[scope]) if _first(n) >= start)


@cache
def _looping_names() -> set[str]:
    """Our calls, and the script's functions and methods that lead to one. A method has a dot."""
    uses: dict[str, set[str | None]] = {}
    looping = {f".{call}" for call in _LOOP_CALLS} | {".".join(call) for call in _TRAINER_CALLS}
    for name, module in list(sys.modules.items()):
        if is_users(name):
            tree = _tree(getattr(module, "__file__", ""))
            looping.update(_imported_trainer_calls(tree))
            methods = [n for c in ast.walk(tree) if isinstance(c, ast.ClassDef) for n in c.body]
            for function in (n for n in ast.walk(tree) if isinstance(n, _FUNCTIONS)):
                key = "." * (function in methods) + function.name
                uses.setdefault(key, set()).update(map(_name, ast.walk(function)))
    while more := {name for name, used in uses.items() if used & looping} - looping:
        looping |= more
    return looping


def _imported_trainer_calls(tree: ast.Module) -> Iterator[str]:
    ours = {(f"steadyrun.{package}", call) for package, call in _TRAINER_CALLS}
    for node in (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)):
        yield from (a.asname or a.name for a in node.names if (node.module, a.name) in ours)


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        owner = getattr(node.func.value, "id", None)
        if (call := (getattr(node.func.value, "attr", owner), node.func.attr)) in _TRAINER_CALLS:
            return ".".join(map(str, call))
        return "." * (owner not in _users_modules()) + node.func.attr
    return None


@cache
def _users_modules() -> set[str]:
    return {name.rpartition(".")[2] for name in list(sys.modules) if is_users(name)}


@cache
def _tree(file: str) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # edited since, or not Python
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")


def _first(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)
