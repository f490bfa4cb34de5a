import os
import subprocess
import sys

import pytest

from steadyrun import dist
from tests.support.processes import start
from tests.support.srun import task_variables

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}


@pytest.mark.parametrize(
    ("variables", "rank", "world_size"),
    [
        pytest.param({}, 0, 1, id="alone"),
        pytest.param({"RANK": 3, "LOCAL_RANK": 0, "WORLD_SIZE": 4}, 3, 4, id="torchrun"),
        pytest.param(task_variables(7, 2, 4), 2, 4, id="srun"),
        pytest.param(SBATCH, 0, 1, id="batch script"),
        pytest.param(
            task_variables(7, 0, 4) | {"SLURM_GTIDS": 0, "SLURM_STEP_TASKS_PER_NODE": 4},
            0,
            1,
            id="batch script submitted by a task",
        ),
        pytest.param(
            task_variables(7, 1, 2) | {"RANK": 11, "WORLD_SIZE": 16}, 11, 16, id="srun torchrun"
        ),
        pytest.param({"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 2}, 1, 2, id="Lightning"),
        pytest.param({"LOCAL_RANK": 0, "NODE_RANK": 1, "WORLD_SIZE": 2}, 1, 2, id="second node"),
        pytest.param({"RANK": "", "WORLD_SIZE": ""}, 0, 1, id="empty"),
    ],
)
def test_position_before_a_group_exists(monkeypatch, variables, rank, world_size):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert (dist.get_rank(), dist.get_world_size()) == (rank, world_size)
    assert dist.is_main_process() == (rank == 0)
    assert not dist.is_initialized()


def world_size_with_terminal():
    os.close(os.open(os.ttyname(os.openpty()[1]), os.O_RDWR))  # now the controlling terminal
    return dist.get_world_size()


def test_srun_pty_is_alone_but_what_inherits_its_variables_is_not():
    env = task_variables(7, 0, 4) | {"SLURM_PTY_PORT": 1}
    assert start(world_size_with_terminal, env=env).result == 1
    assert start(dist.get_world_size, env=env).result == 4


@pytest.mark.parametrize("text", ["one", "-1", "1.0"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("RANK", text)
    with pytest.raises(ValueError, match=f"RANK is '{text}'"):
        dist.get_rank()


def test_rank_zero_only_decides_at_each_call(monkeypatch):
    absolute = dist.rank_zero_only(abs)
    assert (absolute(-2), absolute.__name__) == (2, "abs")
    monkeypatch.setenv("RANK", "3")
    assert absolute(-2) is None
    with pytest.raises(TypeError, match="given 3"):
        dist.rank_zero_only(3)


def test_rank_checks_do_not_import_torch():
    code = (
        "import sys; from steadyrun import dist; from steadyrun.dist._broadcast import broadcast;"
        "print(dist.get_rank(), dist.first_host('n[1]'), broadcast(2), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 n1 2 False\n"
