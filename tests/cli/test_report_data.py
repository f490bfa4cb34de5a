"""What goes into the HTML report, checked without a browser."""

from pathlib import Path

import pytest

from steadyrun._report import summarize
from steadyrun._report._curves import resumes
from steadyrun._report._legend import distinct_colors, short_names
from tests.cli.runs import damage, edit_record, train

LONG = "imagenet21k_vit_base_patch16_finetune"


@pytest.mark.parametrize(
    "expected",
    [
        {"lr=0.1/seed=0": "lr=0.1/seed=0", "lr=0.1/seed=1": "lr=0.1/seed=1"},
        {f"{LONG}_lr=1e-05_{LONG}": "…lr=1e-05…", f"{LONG}_lr=1e-06_{LONG}": "…lr=1e-06…"},
        {f"{LONG},opt=sgd,seed_1": "…opt=sgd…", f"{LONG},opt=adam,seed_1": "…opt=adam…"},
        {f"a_{LONG}_s1": "a…s1", f"a_{LONG}_s2": "a…s2", f"b_{LONG}_s1": "b…", "base": "base"},
        {LONG: "…finetune", f"{LONG}_again": "…_again"},
        {f"{'x' * 48}1": f"…{'x' * 16}1", f"{'x' * 48}2": f"…{'x' * 16}2"},
    ],
)
def test_long_names_keep_what_tells_them_apart(expected):
    assert short_names(list(expected)) == list(expected.values())


def test_colours_do_not_repeat():
    assert len(set(distinct_colors(500))) == 500


def test_a_resume_that_a_rollback_undid_is_not_marked(tmp_path):
    run = train(tmp_path / "run")
    attempts = [
        {"from_step": step, "started": f"2026-01-0{day}T00:00:00+00:00"}
        for day, step in {1: 0, 2: 2, 3: 7, 5: 3, 6: 8}.items()
    ]
    back = {"time": "2026-01-04T00:00:00+00:00", "by": "command", "from_step": 9, "to_step": 3}
    edit_record(run, attempts=attempts, rollbacks=[back | {"skipped": [], "abandoned": "old"}])
    assert resumes(summarize(run)) == [2, 3, 8]


def test_a_run_whose_metrics_are_all_damaged_still_gets_its_page(cli):
    damage(train(Path("run")), range(10))
    result = cli("report", "run")
    assert result.status == 0 and "is damaged" in result.err
    assert "none of its lines is a row" in Path("report.html").read_text("utf-8")
    assert "is damaged" in cli("summary", "run").err


def test_the_secrets_that_an_older_run_stored_stay_out(cli):
    secrets = [f"sk-{index}Xq7vT2mB9pLw4" for index in range(3)]
    first, second = train(Path("runs/a"), fail_at=7), train(Path("runs/b"))
    (second / "config.yaml").write_text(f"api_key: {secrets[0]}\nlogin: {secrets[1]}")
    changes = {"hub.token": {"from": secrets[2]}}
    edit_record(second, {"command": ["train.py", "--password", secrets[1]], "changes": changes})
    error = {"type": "Refused", "message": secrets[0], "traceback": " ".join(secrets)}
    edit_record(first, {"error": error, "reason": secrets[1]})
    assert cli("report", "runs").status == 0
    page = Path("report.html").read_text("utf-8")
    assert "Refused" in page and "--password" in page and "Xq7vT2mB9pLw4" not in page
