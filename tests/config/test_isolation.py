"""What only a process of its own can show: imports, global state, Hydra and memory."""

import subprocess
import sys

import pytest


def python(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


IMPORTS = """
import copy, sys
from steadyrun import config

def heavy():
    print(*sorted({"numpy", "omegaconf", "torch", "yaml"} & set(sys.modules)))

config.flatten(config.diff(config.to_plain(config.Config(a=1)), {}))
heavy()
config.save(config.load({"a": 1}, ["a=2"]), "c.yaml")
config.load("c.yaml")
heavy()

import omegaconf.basecontainer, yaml

def state():
    classes = [yaml.BaseLoader, yaml.SafeLoader, yaml.Loader, yaml.SafeDumper, yaml.Dumper]
    tables = [getattr(c, name) for c in classes for name in dir(c) if name.startswith("yaml_")]
    return repr([tables, omegaconf.basecontainer.BaseContainer._resolvers])

before = state()
config.rewrite("c.yaml", "c.yaml", ["+b=${a}"])
config.save(config.load("c.yaml"), "c.yaml")
print(state() == before)
heavy()
"""


def test_imports_only_what_is_needed_and_changes_no_global_state(tmp_path):
    assert python("-c", IMPORTS, cwd=tmp_path) == ["", "yaml", "True", "omegaconf yaml"]


HYDRA = """
import hydra
from steadyrun import config

@hydra.main(".", "config", version_base="1.3")
def main(cfg):
    config.save(cfg, "saved.yaml")
    print(config.load("saved.yaml"))
    print(config.load("config.yaml"))
    print(config.load(cfg, ["lr=3"]))

main()
"""


def test_inside_a_hydra_program(write, tmp_path):
    write("lr: 1\nname: ${hydra:job.name}-${lr}")
    printed = python(write(HYDRA, "app.py"), "lr=2", cwd=tmp_path)
    assert printed == [str({"lr": lr, "name": f"app-{lr}"}) for lr in (2, 1, 3)]


CAPPED = """
import resource, sys
from steadyrun import config, errors

resource.setrlimit(resource.RLIMIT_AS, (500_000_000, 500_000_000))
for path in sys.argv[1:]:
    try:
        print(config.load(path)["a30"])
    except errors.ConfigError as error:
        print(error)
"""


def tower(first, level, part, joint=""):
    """Thirty lines, each of which refers ten times to the one before."""
    lines = (f"a{n + 1}: &a{n + 1} {level % joint.join([part % n] * 10)}" for n in range(30))
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is only enforced on Linux")
def test_runaway_files_are_refused_under_a_memory_cap(write, tmp_path):
    for n in range(30):
        write(f"_base_: [base{n + 1}.yaml, base{n + 1}.yaml]", f"base{n}.yaml")
    write("", "base30.yaml")
    cases = {
        "aliases.yaml": (tower("x", "[%s]", "*a%d", ","), "expands past the limit"),
        "lists.yaml": (tower("x", "[%s]", "'${a%d}'", ","), "expands past the limit"),
        "text.yaml": (tower("x", "%s", "${a%d}"), "expands past the limit"),
        "select.yaml": (tower("x", "%s", "${oc.select:a%d}"), "expands past the limit"),
        "wide.yaml": (f"a: {'x' * 10**6}\nb: {'${a}' * 1000}", "expands past the limit"),
        "many.yaml": (f"a: 1\nb: {'${a}' * 30_000}", "20,000 interpolations"),
        "nested.yaml": ("a: " + "${" * 2000 + "b" + "}" * 2000, "too long a chain"),
        "deep.yaml": ("a: " + "[" * 10**5, "100 levels"),
        "deep.json": ("[" * 10**5, "100 levels"),
        "deep.toml": ("a." * 200 + "a = 1", "100 levels"),
        "large.yaml": ("#" * 10_000_001, "10,000,000 bytes"),
        "includes.yaml": ("_base_: base0.yaml", "200 files"),
        # These two stay small, but take for ever if each reference is followed anew.
        "merges.yaml": (tower("{x: 1}", "{<<: [%s]}", "*a%d", ","), "{'x': 1}"),
        "empty.yaml": (tower("''", "%s", "${a%d}") + "end", "end"),
        "ahead.yaml": ("\n".join((tower("''", "%s", "${.a%d}") + "end").split("\n")[::-1]), "end"),
    }
    paths = [write(text, name) for name, (text, _) in cases.items()]
    printed = python("-c", CAPPED, *paths, cwd=tmp_path)
    for line, (_, expected) in zip(printed, cases.values(), strict=True):
        assert expected in line
