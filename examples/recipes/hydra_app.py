"""A Hydra app: python hydra_app.py optimizer.lr=0.03, also with --multirun."""

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr


@hydra.main(config_path=".", config_name="hydra_app", version_base=None)
def main(cfg):
    folder = HydraConfig.get().runtime.output_dir
    with sr.Run(folder, cfg, seed=cfg.seed, allow_change=["epochs"]) as run:
        loader = DataLoader(torch.randn(256, 8), cfg.batch_size, shuffle=True)
        model = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 8)).to(run.device)
        opt = hydra.utils.instantiate(cfg.optimizer, model.parameters())
        run.track(model=model, opt=opt)

        for x in run.steps(loader, epochs=cfg.epochs):
            x = x.to(run.device)
            loss = nn.functional.mse_loss(model(x), x)
            loss.backward()
            opt.step()
            opt.zero_grad()
            run.log(loss=loss)


if __name__ == "__main__":
    main()
