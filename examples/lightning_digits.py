"""A Lightning script that resumes exactly. Kill it, and run it again.

python examples/lightning_digits.py epochs=30
steadyrun check -- python examples/lightning_digits.py
"""

import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import steadyrun as sr


class Digits(L.LightningDataModule):
    def setup(self, stage):
        x, y = load_digits(return_X_y=True)
        data = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
        self.train, self.val = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, 64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 512)


class Classifier(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.cross_entropy(self.net(x + torch.randn_like(x) / 10), y)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.net(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


cfg = sr.config.load({"lr": 3e-3, "epochs": 20}, sys.argv[1:])
with sr.Run("runs/lightning-digits", cfg, best="max:accuracy", allow_change="epochs") as run:
    trainer = L.Trainer(
        max_epochs=cfg.epochs,
        devices=1,
        callbacks=[EarlyStopping("accuracy", mode="max", patience=5)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    sr.lightning.fit(run, trainer, Classifier(cfg.lr), datamodule=Digits())
