"""Public names, signatures and flags may be added to, and may never break a caller."""

import pytest

from tests.release import surface


def test_nothing_that_was_promised_has_changed():
    promised = surface.promised()
    assert {"sr.Run.steps", "sr.Run.dir", "steadyrun ls --json", "STEADYRUN_DIR"} <= set(promised)
    assert list(surface.breaks(promised, surface.current())) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, *, b=1)", "(a, c=0, *, d=0, b=1, **more)"),
        ("(a, *, b=1)", "(a=0, b=1)"),
        ("(a, /, *rest)", "(renamed, *others)"),
    ],
)
def test_additions_pass(old, new):
    assert list(surface.breaks({"f": old}, {"f": new, "g": "()"})) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b)", "(a)"),
        ("(a, b)", "(b, a)"),
        ("(a)", "(renamed)"),
        ("(a)", "(a, /)"),
        ("(a)", "(*, a)"),
        ("(a)", "(a, *, b)"),
        ("(a=1)", "(a)"),
        ("(a=1)", "(a=2)"),
        ("(*rest)", "(a=0, *rest)"),
        ("(**more)", "()"),
        ("attribute", "()"),
        ("flag", "takes 1"),
    ],
)
def test_what_breaks_a_caller_fails(old, new):
    assert list(surface.breaks({"f": old}, {"f": new})) == [f"f was {old}, and is {new}"]
    assert list(surface.breaks({"f": old}, {})) == ["f is gone"]
