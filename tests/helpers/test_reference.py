"""Every public name has an example, and "Replace your utils.py" names only what exists."""

import ast
import functools
import inspect
import re

import pytest

import steadyrun as sr
from tests.release.surface import DOCS, public_names

FROM_UTILS = (DOCS / "from-utils.md").read_text(encoding="utf-8")


def test_every_public_name_but_the_errors_has_an_example():
    lacking = [
        name
        for name, member in public_names().items()
        if not name.startswith("sr.errors.") and ">>> " not in (member.__doc__ or "")
    ]
    assert lacking == []


def test_all_72_helpers_are_mapped():
    assert len(set(re.findall(r"^\| `(\w+)` \| `sr\.", FROM_UTILS, re.MULTILINE))) == 72


def test_every_name_on_the_page_is_public():
    assert set(re.findall(r"\bsr(?:\.\w+)+", FROM_UTILS)) <= public_names().keys()


@pytest.mark.parametrize("call", sorted(set(re.findall(r"`(sr\.[\w.]+\(.*?\))`", FROM_UTILS))))
def test_every_call_on_the_page_fits_its_signature(call):
    tree = ast.parse(call, mode="eval").body
    function = functools.reduce(getattr, ast.unparse(tree.func).split(".")[1:], sr)
    positional = [argument for argument in tree.args if not isinstance(argument, ast.Starred)]
    keywords = {keyword.arg: keyword.value for keyword in tree.keywords if keyword.arg}
    signature = inspect.signature(function)
    signature.bind(*positional, **keywords)
    assert set(keywords) <= set(signature.parameters)
