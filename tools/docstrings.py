"""How the reference shows our docstrings, which are Markdown with bare doctests."""

import re

import griffe


class AsCallersSeeIt(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = re.sub(r" *# doctest:.*", "", obj.docstring.value)
            text = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
            obj.docstring.value = text.replace("<BLANKLINE>", "")

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if any(each.callable_path == "contextlib.contextmanager" for each in func.decorators):
            func.returns = str(func.returns).replace("Iterator", "ContextManager", 1)
