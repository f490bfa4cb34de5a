# steadyrun sweep examples/sweep.yaml --dir runs/sweep --jobs 2 -- python examples/digits.py
grid:
  optim:
    lr: [1e-3, 1e-2, 1e-1]
    weight_decay: [0, 1, 10]
  epochs: 3
  seed: [0, 1]
