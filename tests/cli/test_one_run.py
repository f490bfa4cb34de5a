"""`show`, `diff`, `verify` and `export`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import steadyrun as sr
from steadyrun._format._layout import folder_for
from steadyrun._format._verify import verify_checkpoint
from steadyrun.checkpoint._series import remove_checkpoint
from tests.cli.runs import edit_record, snapshot, train


@pytest.fixture
def run(tmp_path):
    return train(tmp_path / "run", {"optim": {"lr": 0.1}})


def test_show_tells_the_whole_story(cli, tmp_path):
    run = train(tmp_path / "run", {"lr": 0.1}, fail_at=7)
    train(run, {"lr": 0.2}, fail_at=10, error="out of memory", nan_from=9, allow_change="lr")
    out = cli("show", run).out
    for fact in ("failed", "step 9 of 10", "best acc 0.7500 at step 8", "0 → 6", "5 → 9"):
        assert fact in out
    for fact in ("lr: 0.1 → 0.2", "last, best", "first NaN or inf at step 9", "out of memory"):
        assert fact in out
    assert any("⠁" <= char <= "⣿" for char in out)
    shown = cli("show", run, "--json").json
    assert shown["metrics"] == {"loss": "NaN", "acc": 0.75}
    assert [checkpoint["step"] for checkpoint in shown["checkpoints"]] == [5, 8]
    assert (len(shown["attempts"]), shown["error"]["type"]) == (2, "Planted")
    assert "out of memory" not in cli("show", train(run, {"lr": 0.2})).out


def test_show_names_a_forks_parent(cli, run, tmp_path):
    fork = train(tmp_path / "fork", {"optim": {"lr": 0.1}}, fork_from=folder_for(run, 8))
    parent = "../run/checkpoints/step-00000008"
    assert f"forked from {parent}" in cli("show", fork).out
    assert [cli("show", r, "--json").json["forked_from"] for r in (fork, run)] == [parent, None]
    assert "forked" not in cli("show", run).out


def test_show_a_run_that_has_nothing_yet(cli, tmp_path):
    result = cli("show", train(tmp_path / "run", fail_at=1))
    assert result.status == 0 and "None so far" in result.out


def test_show_warns_of_a_damaged_history(cli, run):
    path = run / "metrics.jsonl"
    path.write_text(path.read_text().replace('{"step": 5', "oops"))
    result = cli("show", run)
    assert result.status == 0 and "Line 5" in result.err


def test_diff(cli, run, tmp_path):
    other = train(tmp_path / "other", {"optim": {"lr": "0.1"}, "ema": None}, acc=(0.5, 0.25))
    edit_record(run, {"git": {"commit": "aaa", "dirty": False}})
    edit_record(other, {"git": {"commit": "bbb", "dirty": False}})
    train(other, {"optim": {"lr": "0.1"}, "ema": None})  # a rerun, which trains nothing
    found = cli("diff", run, other, "--json").json
    assert found["config"] == {"optim.lr": {"a": 0.1, "b": "0.1"}, "ema": {"b": None}}
    assert found["code"] == {"git.commit": {"a": "aaa", "b": "bbb"}}
    assert found["results"] == {
        "best acc": {"a": 0.75, "b": 0.5},
        "last acc": {"a": 0.75, "b": 0.25},
    }
    assert '"0.1"' in cli("diff", run, other).out and "-0.500" in cli("diff", run, other).out
    assert cli("diff", run, run).out.count("same") == 3


def flip(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def tensors(run, step):
    return next(folder_for(run, step).glob("*.safetensors"))


def replace(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda run: flip(tensors(run, 8)), "step-00000008"),
        (lambda run: tensors(run, 10).unlink(), "step-00000010"),
        (lambda run: tensors(run, 10).write_bytes(b"short"), "step-00000010"),
        (lambda run: flip(folder_for(run, 8) / "manifest.json"), "step-00000008"),
        (lambda run: (folder_for(run, 10) / "manifest.json").unlink(), "step-00000010"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "step-00000010"),
        (lambda run: replace(run / "metrics.jsonl", "0.5", "0.6"), "metrics.jsonl"),
        (lambda run: (run / "run.json").write_text("{"), "run.json"),
    ],
)
def test_verify_names_the_damage_and_changes_nothing(cli, run, damage, named):
    assert cli("verify", run).status == 0
    damage(run)
    before = snapshot(run)
    result = cli("verify", run, "--json")
    [problem] = result.json["problems"]
    assert (result.status, result.json["ok"]) == (1, False) and named in problem
    assert problem in cli("verify", run).out
    assert snapshot(run) == before


def test_verify_one_checkpoint(cli, run):
    flip(tensors(run, 8))
    assert [cli("verify", folder_for(run, step)).status for step in (8, 10)] == [1, 0]
    moved = shutil.move(folder_for(run, 10), "moved")
    assert cli("verify", moved, "--json").json["checkpoints"][0]["step"] == 10


def test_debris_and_pruning_are_not_damage(cli, run, monkeypatch):
    folder_for(run, 15).mkdir()
    rehash = verify_checkpoint

    def pruned_meanwhile(manifest):
        if manifest.meta.step == 8:
            remove_checkpoint(manifest.folder)
        rehash(manifest)

    monkeypatch.setattr("steadyrun._report._checkpoints.verify_checkpoint", pruned_meanwhile)
    result = cli("verify", run, "--json")
    found = [
        (checkpoint["step"], checkpoint["status"]) for checkpoint in result.json["checkpoints"]
    ]
    assert (result.status, found) == (0, [(10, "intact"), (15, "incomplete")])


def test_export(cli, run):
    assert cli("export", run, "m.safetensors", "--at", "8", "--dtype", "bfloat16").status == 0
    expected = sr.load_weights(run, at="best")["weight"].bfloat16()
    assert torch.equal(load_file("m.safetensors")["weight"], expected)
    assert cli("export", run, "release", "--json").json["target"] == "release"
    for flags in (["--at", "3"], ["--at", "newest"], ["--dtype", "int3"], ["--prefix", "head"]):
        assert cli("export", run, "x.safetensors", *flags).status == 2
    flip(tensors(run, 8))
    result = cli("export", run, "x.safetensors", "--at", "best")
    assert result.status == 1 and "damaged" in result.err


def test_export_takes_a_wrong_choice_of_weights_for_a_wrong_call(cli, run):
    torch.save({"weight": torch.tensor([1e9])}, "one.pt")
    torch.save({name: {"weight": torch.randn(2)} for name in ("actor", "critic")}, "two.pt")
    for call, repair in [
        ([run, "--name", "ema"], "Pass --name one of 'model'."),
        (["two.pt"], "Pass --name one of 'actor', 'critic'."),
        (["one.pt", "--name", "ema"], "leave out --name."),
        (["one.pt", "--dtype", "float16"], "Export with --dtype 'bfloat16', or none."),
    ]:
        result = cli("export", *call, "x.safetensors")
        assert result.status == 2 and repair in result.err
    torch.save({"epoch": 3}, "name=none.pt")
    assert cli("export", "name=none.pt", "x.safetensors").status == 1


@pytest.mark.parametrize("call", [["show"], ["verify"], ["diff", "runs/a"]])
def test_a_name_beside_a_run_points_to_it(cli, tmp_path, call):
    train(tmp_path / "runs" / "a")
    for name in ("runs", "runs/a/run.json", "runs/a/checkpoints"):
        result = cli(*call, name)
        assert result.status == 2 and result.err.endswith("own folder, such as runs/a.\n")
    assert cli(*call, "runs/b") == (2, "", "Error: There is no folder runs/b.\n")


def test_show_warns_of_lost_checkpoints(cli, run):
    assert cli("show", run).err == ""
    (folder_for(run, 8) / "manifest.json").write_text("{")
    assert "step-00000008 is damaged" in cli("show", run).err
    shutil.rmtree(run / "checkpoints")
    result = cli("show", run)
    assert "None left" in result.out and "step-00000010 was complete, but" in result.err
