epochs: 3
optim:
  lr: 0.5
  momentum: 0.5
