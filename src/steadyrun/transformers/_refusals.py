"""What a resume could not repeat, refused before the first step."""

from __future__ import annotations

from typing import Any

from steadyrun._session import Session
from steadyrun.errors import UsageError


def refuse_the_trainer(trainer: Any, session: Session, resume_from_checkpoint: object) -> None:
    args = trainer.args
    if resume_from_checkpoint:
        raise UsageError(
            "The run resumes by itself, so leave out resume_from_checkpoint. To start from such a "
            "folder's weights, call sr.load_weights(folder, model) first."
        )
    splits_the_state = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "parallelism_config": args.parallelism_config is not None,
        "A model that is spread over devices": trainer.is_model_parallel
        or getattr(trainer, "is_distributed_loading_by_transformers", False),
        "DataParallel, which the Trainer uses if one process sees several GPUs,": args.n_gpu > 1,
        "XLA": args.device.type == "xla",
    }
    for name in (name for name, is_used in splits_the_state.items() if is_used):
        raise UsageError(
            f"{name} keeps state where steadyrun cannot restore it exactly. Use one device (set "
            "CUDA_VISIBLE_DEVICES=0), or DDP, with one process for each device under torchrun."
        )
    optim = getattr(args.optim, "value", args.optim)
    if trainer.optimizer is None and optim.endswith(("_layerwise", "lomo")):
        raise UsageError(
            f"optim={optim!r} updates the weights during the backward pass, with state that no "
            "checkpoint holds. Choose another optimizer."
        )
    if args.auto_find_batch_size:
        raise UsageError(
            "With auto_find_batch_size, the free memory at each start decides the results. Turn "
            "it off, and set per_device_train_batch_size."
        )
    if args.enable_jit_checkpoint:
        raise UsageError(
            "enable_jit_checkpoint would take SIGTERM from the run, which saves and stops on it "
            "by itself. Turn it off."
        )
    if session.team.size != args.world_size:
        raise UsageError(
            f"The Run has {session.team.size} process(es), but the Trainer has {args.world_size}. "
            "Start the script with torchrun or `accelerate launch`, also under srun, whose tasks "
            "the Trainer does not know; on CPUs, set use_cpu=True."
        )
