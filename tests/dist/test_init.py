import socket
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

from steadyrun import dist
from steadyrun.dist import _group, _port_discovery, _rendezvous
from steadyrun.dist._broadcast import broadcast
from steadyrun.errors import UsageError
from tests.support.processes import free_port, results, run_ranks, start, start_ranks, wait_until
from tests.support.srun import task_variables, unused_job_ids

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def join(word="word", **options):
    dist.init(**options)
    found = dist.get_rank(), dist.get_world_size(), broadcast(f"{word} from {dist.get_rank()}")
    torch.distributed.barrier()
    dist.cleanup()
    return found


def joined(word="word", size=2):
    return [(rank, size, f"{word} from 0") for rank in range(size)]


def start_task(job, rank, fn=join, *args, step=0, env=None, **kwargs):
    return start(fn, *args, env=task_variables(job, rank, 2, step) | (env or {}), **kwargs)


def test_torchruns_variables():
    assert run_ranks(3, join) == joined(size=3)


def test_arguments_win_over_variables():
    options = {"address": "127.0.0.1", "port": free_port(), "world_size": 2}
    stale = {"RANK": 7, "WORLD_SIZE": 9, "MASTER_PORT": free_port()}
    assert results([start(join, rank=rank, env=stale, **options) for rank in (0, 1)]) == joined()


def test_a_lone_process_makes_no_group(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    dist.init()
    assert not dist.is_initialized()


def test_torchrun_gets_a_group_of_one():
    assert run_ranks(1, join, env={"TORCHELASTIC_RUN_ID": "none"}) == joined(size=1)


def keep_own_group():
    torch.distributed.init_process_group("gloo")
    group = torch.distributed.group.WORLD
    return dist.init(), torch.distributed.group.WORLD is group, join()


def test_an_existing_group_is_kept():
    assert run_ranks(2, keep_own_group) == [(torch.device("cpu"), True, one) for one in joined()]


def join_repeatedly():
    found = []
    for turn in range(4):
        if dist.get_rank() == turn % 2:
            time.sleep(0.05)  # each rank is the late one in turn
        found.append(join(turn))
        dist.cleanup()
    return found


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_init_after_cleanup(launcher):
    if launcher == "srun":
        [job] = unused_job_ids(1)
        children = [start_task(job, rank, join_repeatedly) for rank in (0, 1)]
    else:
        children = start_ranks(2, join_repeatedly)
    assert results(children) == [[joined(turn)[rank] for turn in range(4)] for rank in (0, 1)]


def test_a_restart_ignores_what_the_dead_left_in_torchruns_store():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    agent = {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    assert run_ranks(2, join, "first", env=agent) == joined("first")

    def start_rank(rank):
        tickets = store.add("steadyrun/tickets", 0)
        env = {**agent, "MASTER_ADDR": "127.0.0.1", "RANK": rank, "WORLD_SIZE": 2}
        child = start(join, "second", env=env)
        wait_until(lambda: rank == 0 or store.add("steadyrun/tickets", 0) > tickets)
        return child

    victim = start_rank(1)  # dies while it waits for rank 0
    victim.signal(9)
    victim.wait()
    early = start_rank(1)
    assert results([start_rank(0), early]) == joined("second")


def test_jobs_and_steps_on_one_host_stay_apart():
    a, b = unused_job_ids(2)
    steps = [(a, 0), (a, 1), (b, 0)]
    ones, zeros = (
        [start_task(job, rank, join, f"{job}.{step}", step=step) for job, step in steps]
        for rank in (1, 0)
    )
    for (job, step), ranks in zip(steps, zip(zeros, ones, strict=True), strict=True):
        assert results(ranks) == joined(f"{job}.{step}")


def test_ports_that_are_held_are_passed_over():
    [job] = unused_job_ids(1)
    silent, bound, talking = _port_discovery.candidate_ports(f"{job}.0")[:3]
    with (
        socket.create_server(("127.0.0.1", silent)) as listener,
        socket.socket() as not_listening,
        socket.create_server(("127.0.0.1", talking)) as other_job,
    ):
        not_listening.bind(("127.0.0.1", bound))

        def answer_as_another_job():
            with other_job.accept()[0] as caller:
                caller.sendall(f"steadyrun {job}.00 {silent}\n".encode())

        thread = threading.Thread(target=answer_as_another_job, daemon=True)
        thread.start()
        assert results([start_task(job, rank) for rank in (0, 1)]) == joined()
        thread.join()
        with listener.accept()[0] as caller:
            assert caller.recv(1) == b""  # the stranger was sent nothing


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_NODELIST": "not[a-list"},
        {"SLURM_STEP_NODELIST": "not[a-list", "MASTER_ADDR": "127.0.0.1"},
    ],
    ids=["the step's first node", "an explicit address wins"],
)
def test_address_on_several_nodes(variables):
    [job] = unused_job_ids(1)
    env = variables | {"SLURM_STEP_NUM_NODES": 2}
    assert results([start_task(job, rank, env=env) for rank in (0, 1)]) == joined()


def join_from(node, names):
    """All nodes are this machine, so each is told which addresses count as its own."""
    with mock.patch.object(_group, "is_this_host", lambda address: address == names[node]):
        found = join()
    return found, bool(_rendezvous._servers)


@pytest.mark.parametrize(("address", "host"), [("", 1), ("127.0.0.1", 1), ("localhost", 0)])
def test_task_0_need_not_be_on_the_first_node(address, host):
    [job], names = unused_job_ids(1), ["127.0.0.1", "localhost"]
    env = {"SLURM_STEP_NODELIST": ",".join(names), "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": 0}
    env["MASTER_ADDR"] = address
    tasks = [
        start_task(job, rank, join_from, node, names, env=env | {"SLURM_NODEID": node})
        for rank, node in enumerate([1, 0])
    ]
    assert results(tasks) == [(found, rank == host) for rank, found in enumerate(joined())]


def test_an_explicit_port_that_is_held_fails_clearly():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        child = start_task(1, 0, env={"MASTER_PORT": port})
        assert child.wait() == 1
    assert f"UsageError: Rank 0 cannot listen at 127.0.0.1, port {port}" in child.output


def test_a_rank_does_not_join_another_job_on_the_same_explicit_port():
    env = {"MASTER_PORT": free_port()}
    host, stranger = start_task(1, 0, env=env), start_task(2, 1, env=env)
    assert stranger.wait() == 1
    assert "serves a job of 2 ranks in Slurm step 1.0" in stranger.output
    assert results([host, start_task(1, 1, env=env)]) == joined()


@pytest.mark.parametrize(("rank", "message"), [(0, "Only 1 of 2 ranks"), (1, "did not answer")])
def test_a_missing_rank_is_reported(rank, message):
    [job] = unused_job_ids(1)
    child = start_task(job, rank, timeout=timedelta(seconds=0.5))
    assert child.wait() == 1
    assert message in child.output


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"port": 70000}, ValueError, "from 1 to 65535, but is 70000"),
        ({"port": "29500"}, TypeError, "'29500'"),
        ({"rank": -1}, ValueError, "0 or more"),
        ({"rank": 2, "world_size": 2}, ValueError, "below the world size"),
        ({"world_size": 2}, ValueError, "has no rank"),
        ({"rank": 0, "world_size": 2}, ValueError, "MASTER_ADDR"),
        ({"timeout": 5}, TypeError, "timedelta"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        dist.init(**options)


def test_collectives_refuse_to_pretend_without_a_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"dist\.init"):
        dist.mean(1.0)
    with pytest.raises(UsageError, match=r"dist\.init"):
        dist.average_gradients(torch.nn.Linear(1, 1))
