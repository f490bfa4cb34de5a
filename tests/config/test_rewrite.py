import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadyrun.config import load, rewrite, sort_keys
from steadyrun.config._overrides import format_override
from steadyrun.errors import ConfigError
from tests.config.strategies import values

TEXT = """\
# Réglages 🙂
name:   "café"  # quoted
resume:
optim: &optim
    lr: &lr 1e-3    # tuned
    betas: [0.9, 0.99]

# The head
head:
    <<: *optim
    floor: *lr
tail: *optim
layers:  # in order
- width: 1
  act: null
-   {width: 2}
notes: |
  some text

path: !!python/object/apply:pathlib.PosixPath
- a
- b
last: 010"""
KEYS = [
    *("name", "resume", "new", "new.deep", "notes", "path", "last", "optim.lr", "optim.eps"),
    *("optim.betas", "optim.betas.1", "optim.betas.2", "head", "head.lr", "head.floor", "tail.lr"),
    *("layers", "layers.0", "layers.0.act", "layers.0.new", "layers.1.new", "layers.2"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("override", "old", "new"),
    [
        ("name=no", '"café"', "'no'"),
        ("resume=a.pt", "resume:", "resume: a.pt"),
        ("notes=x", "|\n  some text", "x"),
        ("head.lr=1", "floor: *lr", "floor: *lr\n    lr: 1.0"),
        ("layers.1.width=3", "width: 2", "width: 3"),
        ("+layers.0.n=3", "act: null", "act: null\n  n: 3"),
        ("+layers.2=3", "2}", "2}\n- 3"),
        ("layers=[]", "  # in order\n- width: 1\n  act: null\n-   {width: 2}", " []  # in order"),
        ("+a.b=1", "010", "010\na:\n  b: 1"),
        ("last=10", "", ""),
    ],
)
def test_only_the_change_is_written(write, override, old, new, newline):
    path = write(TEXT.replace("\n", newline))
    rewrite(path, path, [override])
    assert path.read_bytes().decode() == TEXT.replace(old, new).replace("\n", newline)


@settings(max_examples=200)
@given(st.sampled_from(KEYS), values)
def test_the_copy_loads_as_the_source_with_overrides(tmp_path_factory, key, value):
    source, target = (tmp_path_factory.getbasetemp() / name for name in ("from.yaml", "to.yaml"))
    source.write_text(TEXT, encoding="utf-8")
    overrides = [format_override(f"++{key}", value)]
    rewrite(source, target, overrides)
    assert repr(sort_keys(load(target))) == repr(sort_keys(load(source, overrides)))
    assert "# tuned\n" in target.read_text(encoding="utf-8")


def test_inherited_keys_and_a_target_in_another_folder(write, tmp_path):
    write("optim: {lr: 0.1, eps: 1}", "base.yaml")
    target = tmp_path / "runs" / "c.yaml"
    rewrite(write("_base_: base.yaml\nout: ${optim.lr}\n"), target, {"optim": {"lr": 0.2}})
    assert target.read_text() == "_base_: ../base.yaml\nout: ${optim.lr}\noptim:\n  lr: 0.2\n"


@pytest.mark.parametrize("text", ["", "# only a comment", "{}\n", "---\n"])
def test_adding_to_an_empty_file(write, text):
    rewrite(path := write(text), path, ["+a=1"])
    assert load(path) == {"a": 1}


@pytest.mark.parametrize(("word", "message"), [("nam=x", "Did you mean"), ("++optim=1", "anchor")])
def test_a_refusal_leaves_the_file(write, word, message):
    with pytest.raises(ConfigError, match=message):
        rewrite(path := write(TEXT), path, [word])
    assert path.read_text(encoding="utf-8") == TEXT
