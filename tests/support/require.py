"""Tests that need a system program skip without it, except in CI."""

import os
import shutil

import pytest


def require(condition, reason):
    if condition:
        return
    if os.environ.get("STEADYRUN_TESTS_NO_SKIP"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    """The path of a program that the test cannot do without."""
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    require(path, f"{name} is not installed")
    return path
