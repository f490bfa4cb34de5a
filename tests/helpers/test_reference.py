"""The API reference is current, and "Coming from utils.py" names only what exists."""

import ast
import functools
import inspect
import re

import pytest

import steadyrun as sr
from tools import api_reference

FROM_UTILS = (api_reference.PAGE.parent / "from-utils.md").read_text(encoding="utf-8")


def test_the_reference_is_current():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.render(), "Run `python -m tools.api_reference`."


def test_every_public_name_but_the_errors_has_an_example():
    lacking = [
        name
        for module, members in api_reference.public_names().items()
        for name, member in members.items()
        if module is not sr.errors and ">>> " not in (member.__doc__ or "")
    ]
    assert lacking == []


def test_all_72_helpers_are_mapped():
    assert len(set(re.findall(r"^\| `(\w+)` \| `sr\.", FROM_UTILS, re.MULTILINE))) == 72


def test_every_name_on_the_page_is_public():
    public = {name for members in api_reference.public_names().values() for name in members}
    assert set(re.findall(r"\bsr(?:\.\w+)+", FROM_UTILS)) <= public


@pytest.mark.parametrize("call", sorted(set(re.findall(r"`(sr\.[\w.]+\(.*?\))`", FROM_UTILS))))
def test_every_call_on_the_page_fits_its_signature(call):
    tree = ast.parse(call, mode="eval").body
    function = functools.reduce(getattr, ast.unparse(tree.func).split(".")[1:], sr)
    positional = [argument for argument in tree.args if not isinstance(argument, ast.Starred)]
    keywords = {keyword.arg: keyword.value for keyword in tree.keywords if keyword.arg}
    signature = inspect.signature(function)
    signature.bind(*positional, **keywords)
    assert set(keywords) <= set(signature.parameters)
