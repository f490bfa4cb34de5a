"""`dist.average_gradients` against one `all_reduce` a tensor: 200 small tensors on 2 ranks."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import ON_CPUS, Result, interleave, seconds
from steadyrun import dist
from tests.support.processes import reaping, run_ranks


def time_rank() -> dict[str, list[float]]:
    torch.set_num_threads(1)
    dist.init(backend="gloo")
    model = torch.nn.ParameterList(torch.zeros(32, 32) for _ in range(200))
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)

    def one_by_one() -> None:
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
            parameter.grad /= 2

    def together(work: Callable[[], None]) -> float:
        torch.distributed.barrier()
        return seconds(work)

    trials = {
        "ours": lambda: together(lambda: dist.average_gradients(model)),
        "peer": lambda: together(one_by_one),
    }
    samples = interleave(trials, rounds=15)
    dist.cleanup()
    return samples


def measure() -> Iterator[Result]:
    with reaping():
        samples, _ = run_ranks(2, time_rank, env=ON_CPUS)
    yield Result(
        "average_gradients, 200 tensors on 2 ranks",
        samples["ours"],
        "one all_reduce a tensor",
        samples["peer"],
        target=1 / 3,
    )
