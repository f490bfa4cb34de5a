"""Cross-validation in one process: a Run for each fold."""

import statistics

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steadyrun as sr

FOLDS = 3

sr.seeding.set_seed(0)  # the data and the split are made before any Run has seeded
inputs = torch.randn(192, 8)
labels = (inputs[:, 0] > inputs[:, 1]).long()
fold_of = torch.randperm(len(inputs)) % FOLDS


def train(fold):
    held_out = fold_of == fold
    loader = DataLoader(TensorDataset(inputs[~held_out], labels[~held_out]), 16, shuffle=True)
    with sr.Run(f"runs/kfold/{fold}", {"fold": fold}, seed=fold) as run:
        model = nn.Linear(8, 2).to(run.device)
        opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        run.track(model=model, opt=opt)

        for x, y in run.steps(loader, epochs=4):
            loss = nn.functional.cross_entropy(model(x.to(run.device)), y.to(run.device))
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)

        # On a rerun, a finished fold takes no steps but has its weights back, so score it here.
        guesses = model(inputs[held_out].to(run.device)).argmax(dim=1).cpu()
        accuracy = (guesses == labels[held_out]).float().mean().item()
        run.log(accuracy=accuracy)
    return accuracy


print(f"Mean accuracy: {statistics.mean(train(fold) for fold in range(FOLDS)):.3f}")
