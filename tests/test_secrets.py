"""Secrets reach the script, and nothing that is stored or printed. All of them are dummies."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import steadyrun as sr
from steadyrun import cli
from steadyrun._format._manifest import seal
from steadyrun._secrets import _hide, hide, hide_command, hide_settings
from tests.cli.runs import edit_record, train
from tests.release.stored_runs import home
from tests.support.bits import leaks

OLD, NEW = "dummyAAAA1111bbbb2222", "dummyCCCC3333dddd4444"


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(_hide, "_met", set())
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)


def test_names_of_secrets():
    names = """
        token hub.token HF_TOKEN use_auth_token push_to_hub_token acme_token apiKey APIKEY
        X-Api-Key wandb.key OPENAI_API_KEY_2 aws_access_key_id aws_secret_access_key client_secret
        password db_pass PGPASSWORD passphrase headers.Authorization credentials secrets.anything
        tokens.hf slack.webhook_url private_key roboflow_key auth
    """
    for name in names.split():
        tree = sr.config.unflatten({name: OLD})
        assert sr.config.flatten(hide_settings(tree)) == {name: "***"}
    odd = {"password": 123456, "api_keys": ["a", "b"], "hub": {"token": "x"}}
    assert hide_settings(odd) == {
        "password": "***",
        "api_keys": ["***"] * 2,
        "hub": {"token": "***"},
    }


def test_pairs_and_paths():
    headers = [("Accept", "text/plain"), ("X-Api-Key", OLD)]
    settings = {"headers": headers, "data": Path(f"https://me:{NEW}@host/a")}
    assert hide_settings(sr.config.to_plain(settings)) == {
        "headers": [["Accept", "text/plain"], ["X-Api-Key", "***"]],
        "data": "https:/***@host/a",
    }


def test_settings_that_only_sound_secret():
    names = """
        max_tokens tokenizer hf_tokenizer eos_token pad_token mask_token token_type special_tokens
        api_key_file password_env cache_key keyword author secretary bypass forward_pass two_pass
        secret_message tokens.start
    """
    settings = dict.fromkeys(names.split(), OLD) | {
        "first_stage_key": "image_256",
        "key": "val/accuracy_top1",
        "token": "<|endoftext|>",
        "rare_token": "sks",
        "use_auth_token": True,
        "api_key": None,
        "hf_token": "",
        "secret": 100,
        "data": ["ssh://git@host/a", "http://host:80/a@v2", "abfs://box@acct/a", "hf://a/b@main"],
        "url": "https://host/get?key=train/part-1.tar&max_tokens=5",
        "prompt": "Keep the secret: banana. Enter password: now",
    }
    assert hide_settings(settings) == settings


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("https://me:{}@host/a.git", "https://***@host/a.git"),
        ("git+https://{}@host/a@v1", "git+https://***@host/a@v1"),
        ("s3://ID:a/b+{}@bucket/a", "s3://***@bucket/a"),
        ("redis://:p@{}@host:1", "redis://***@host:1"),
        ("https://me@corp.org:{}@host/a", "https://***@host/a"),
        ("https://host/a?v=2&access_token={}&b=1", "https://host/a?v=2&access_token=***&b=1"),
        ("https://host/a?key={}", "https://host/a?key=***"),
        ("https://h/a?v=2&se=2030&sig={}", "https://h/a?v=2&se=***&sig=***"),
        ("pipe:curl -H 'Authorization: Bearer {}' x", "pipe:curl -H 'Authorization: ***' x"),
        ("Server=a;Password={};Port=1", "Server=a;Password=***;Port=1"),
        ("login --token {} --quiet", "login --token *** --quiet"),
        ('{{"api_key": "a {}", "n": 1}}', '{"api_key": "***", "n": 1}'),
        ("hub={{token: {}}}", "hub={token: ***}"),
    ],
)
def test_secrets_within_text(text, hidden):
    assert hide(text.format(OLD)) == hide(hidden) == hidden
    assert hide_settings({"a": [text.format(NEW)]}) == {"a": [hidden]}


def test_a_value_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", OLD)
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", NEW])
    settings = {"password": "p@ss w0rd", "a": "x/p%40ss%20w0rd", "b": f"<{OLD}>", "c": NEW}
    assert hide_settings(settings) == {"password": "***", "a": "x/***", "b": "<***>", "c": "***"}
    words = ["-p", "p@ss w0rd", "+db.password=a b;c", "--api-key", "x", "--eos-token", "end"]
    assert hide_command(words) == ["-p", "***", "+db.password=***", "--api-key", "***", *words[5:]]
    plain = {"password": "postgres", "user": "postgres", "call": "psql -W postgres"}
    assert hide_settings(plain) == {"password": "***", "user": "postgres", "call": "psql -W ***"}


def test_a_listed_variable_and_curls_login():
    def given(one, other):
        env = [{"name": "HF_TOKEN", "value": one}, {"name": "LANG", "value": "C"}]
        return {"env": env, "shards": f"pipe:curl -s -u me:{other} https://host/0.tar"}

    assert hide_settings(given(OLD, NEW)) == given("***", "***")


def settings(token, lr=0.1):
    return {"lr": lr, "hub": {"token": token}, "fetch": f"get {token} now"}


def printed(capsys, *commands):
    for words in commands:
        with pytest.raises(SystemExit) as end:
            cli.main(list(map(str, words)))
        assert end.value.code == 0
    return "".join(capsys.readouterr())


def test_a_run_keeps_none_and_a_rotation_is_no_change(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "-t", OLD])
    train(tmp_path, settings(OLD), fail_at=7, error=f"401 for {OLD}")
    with pytest.raises(sr.errors.ChangeError, match=r"^[^*]*lr: 0.1 -> 0.2[^*]*$"):
        train(tmp_path, settings(NEW, lr=0.2))
    assert "401 for ***" in printed(capsys, ["show", tmp_path])
    train(tmp_path, settings(NEW))
    with sr.Run(tmp_path, settings(NEW)):
        sr.console.info("Using %s", NEW)
    assert leaks(tmp_path, "dummy") == [] and "dummy" not in capsys.readouterr().err
    assert sr.read_runs(tmp_path)[0]["fetch"] == "get *** now"

    sys.excepthook(OSError, OSError(f"401 for {NEW}"), None)
    assert capsys.readouterr().err == "OSError: 401 for ***\n"


class Client:
    def __init__(self, token):
        self.state = {"urls": [f"https://host/{token}"], "login": token, "calls": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_tracked_secret_is_not_stored_and_follows_the_script(tmp_path):
    for steps, token in ((2, OLD), (4, NEW)):
        _hide._met.clear()
        cfg, client = settings(token) | {"session_token": None}, Client(token)
        with sr.Run(tmp_path, cfg, save_every=1) as run:
            cfg["session_token"] = f"own-id-{steps}"  # of no config or command, so it is state
            model, urls = torch.nn.Linear(1, 1), [f"https://host/{token}"]
            model.hparams = {"logins": ({"token": token},), "calls": 0}
            run.track(cfg=cfg, client=client, model=model, urls=urls, hparams=model.hparams)
            for _ in run.steps(steps=steps):
                client.state["calls"] += 1
                model.hparams["calls"] += 1
        assert model.hparams == {"logins": ({"token": token},), "calls": steps}
        assert urls == [f"https://host/{token}"]
        assert cfg == settings(token) | {"session_token": "own-id-2"}
        assert client.state == Client(token).state | {"calls": steps}
        assert leaks(tmp_path, "dummy") == []


def test_errors_and_help_quote_none(capsys):
    with pytest.raises(SystemExit):
        sr.config.load(settings(OLD), ["--help"])
    assert "hub.token='***'" in capsys.readouterr().out
    with pytest.raises(sr.errors.ConfigError, match=r"takes a number, not '\*\*\*'"):
        sr.config.load({"api_key": 0}, [f"api_key={NEW}"])
    with pytest.raises(sr.errors.CommandError, match=r"`false --token '\*\*\*'` failed"):
        sr.shell.run(["false", "--token", "dummy-third"])


def test_a_format_1_run_is_hidden_until_a_resume_cleans_it(tmp_path, capsys):
    run = shutil.copytree(home(1) / "one/run", tmp_path / "run")
    first = "dummyEEEE5555"  # before an allowed change
    shutil.copytree(run / "checkpoints/step-00000002", run / "checkpoints/damaged-step-00000009")
    for path in run.glob("checkpoints/*/manifest.json"):
        document = json.loads(path.read_bytes())
        del document["steadyrun_hash"]
        document["meta"]["config"] = settings(OLD)
        path.write_bytes(seal(document))
    with open(run / "checkpoints/damaged-step-00000009/manifest.json", "ab") as damaged:
        damaged.write(b"!")
    sr.config.save(settings(OLD), run / "config.yaml")
    (run / "log.txt").write_text(f"Changed hub.token: '{first}' -> '{OLD}'\n")
    attempt = {
        "command": ["train.py", "-t", OLD],
        "changes": {"hub.token": {"from": first, "to": OLD}},
        "error": {"type": "OSError", "message": f"401 for {OLD}", "traceback": f"not {first}"},
    }
    edit_record(run, attempt, status="failed")
    other = train(tmp_path / "other")
    said = printed(capsys, ["show", run], ["show", run, "--json"], ["diff", run, other])
    assert "401 for ***" in said and "dummy" not in said + str(sr.read_runs(tmp_path))

    _hide._met.clear()
    printed(capsys, ["push", run, tmp_path / "copy"], ["verify", tmp_path / "copy"])
    assert leaks(tmp_path / "copy", "dummy") == []

    _hide._met.clear()
    with sr.Run(run, settings(NEW), seed=7) as resumed:
        assert resumed.resumed
    assert leaks(run, "dummy") == []
    printed(capsys, ["verify", run])
