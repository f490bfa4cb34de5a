"""A Lightning script on two ranks: `interrupted.py SIGNAL STEP` signals rank 0 in a validation."""

import signal
import sys

import lightning.pytorch as pl

import steadyrun as sr
from tests.trainers.modules import Plain, loader, trainer_for


def train(folder, name=None, step=-1):
    def interrupt(trainer, *_):
        if trainer.global_step == int(step) and trainer.global_rank == 0:
            signal.raise_signal(signal.Signals[name])

    pl.seed_everything(1)
    callback = pl.callbacks.LambdaCallback(on_validation_batch_end=interrupt)
    trainer = trainer_for(max_epochs=3, devices=2, val_check_interval=2, callbacks=callback)
    run = sr.Run(folder, save_every=1, keep=99)
    sr.lightning.fit(run, trainer, Plain(), loader(16), loader(4))


if __name__ == "__main__":
    train("run", *sys.argv[1:])
