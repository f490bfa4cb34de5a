import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadyrun.dist import first_host
from steadyrun.dist._hosts import is_this_host
from tests.support.require import program

CASES = {
    "gpu[01-04,07]": "gpu01",
    "ip-10-0-1-[5-6]": "ip-10-0-1-5",
    "a,b[001,003]": "a",
    "node1": "node1",
    "a,b[001,003],c": "a",
    "gpu-x-[08-11]": "gpu-x-08",
    "alpha,beta": "alpha",
    "n[1,2]": "n1",
    "n[9,3-4]": "n9",
    "r[2-3]n[07-10]": "r2n07",
    "ip-9-1,n[1-2]": "ip-9-1",
    "b.example.org a": "b.example.org",
}


@pytest.fixture(scope="module")
def scontrol_first(tmp_path_factory):
    """`scontrol show hostnames` needs a config file, but calls no daemon."""
    scontrol = program("scontrol")
    config = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    config.write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    env = {**os.environ, "SLURM_CONF": str(config)}
    return lambda nodelist: subprocess.check_output(
        [scontrol, "show", "hostnames", nodelist], env=env, text=True
    ).split()[0]


@pytest.mark.parametrize(("nodelist", "host"), CASES.items())
def test_known_lists(nodelist, host):
    assert first_host(nodelist) == host


@pytest.mark.slow
def test_known_lists_agree_with_scontrol(scontrol_first):
    assert {nodelist: scontrol_first(nodelist) for nodelist in CASES} == CASES


@st.composite
def ranges(draw):
    low, width = draw(st.integers(0, 120)), draw(st.integers(1, 4))
    high = draw(st.none() | st.integers(low, low + 3))
    return f"{low:0{width}}" + ("" if high is None else f"-{high:0{width}}")


names = st.from_regex(r"[a-z][a-z0-9.-]{0,6}", fullmatch=True)
brackets = st.builds(
    lambda name, items: f"{name}[{','.join(items)}]",
    names,
    st.lists(ranges(), min_size=1, max_size=3),
)
hosts = names | st.lists(brackets, min_size=1, max_size=2).map("".join)


@pytest.mark.slow
@given(st.lists(hosts, min_size=1, max_size=3).map(",".join))
def test_any_list_agrees_with_scontrol(scontrol_first, nodelist):
    assert first_host(nodelist) == scontrol_first(nodelist)


def test_text_after_the_brackets_is_kept():
    assert first_host("n[01-02]-ib,m") == "n01-ib"


@pytest.mark.parametrize("nodelist", ["", ",", "n[1-", "n]", "n[]", "n[a-b]", "n[3-1]", "a,n[[1]]"])
def test_bad_lists(nodelist):
    with pytest.raises(ValueError, match="not a Slurm host list"):
        first_host(nodelist)


def test_the_default_is_the_jobs_list(monkeypatch):
    with pytest.raises(ValueError, match="SLURM_JOB_NODELIST"):
        first_host()
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[3-4]")
    assert first_host() == "gpu3"
    with pytest.raises(TypeError, match=r"\['a'\]"):
        first_host(["a"])


def test_a_machine_knows_its_own_addresses():
    assert is_this_host("localhost") and not is_this_host("192.0.2.1")  # nothing is sent
