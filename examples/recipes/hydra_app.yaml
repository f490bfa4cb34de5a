seed: 0
epochs: 10
batch_size: 32
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01

# Hydra's default folder has the time in its name, so a rerun would never find its checkpoints.
hydra:
  run:
    dir: runs/hydra/lr=${optimizer.lr},seed=${seed}
  sweep:
    dir: runs/hydra
    subdir: lr=${optimizer.lr},seed=${seed}
