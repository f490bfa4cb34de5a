import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import steadyrun as sr
from steadyrun.errors import CheckpointError
from tests.weights.models import Net, assert_same

find, find_last_version = sr.checkpoint.find, sr.checkpoint.find_last_version
ROOT = Path("logs[v1]")  # brackets are plain text


def make(names):
    for name in names.split():
        path = ROOT / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir() if name.endswith("/") else path.touch()


@pytest.mark.parametrize(
    ("names", "which", "expected"),
    [
        ("last.ckpt s010000.ckpt last_checkpoint.pth", "last", "last.ckpt"),
        ("last.ckpt last-v2.ckpt last-v10.ckpt", "last", "last-v10.ckpt"),
        ("last_checkpoint.pth epoch_3-step_50.ckpt", "last", "last_checkpoint.pth"),
        ("s9000.ckpt s010000.ckpt e003-s001200.ckpt", "last", "s010000.ckpt"),
        ("epoch_3-step_50.ckpt epoch_10-step_170.ckpt", "last", "epoch_10-step_170.ckpt"),
        ("epoch=9-loss=0.95.ckpt epoch=10-loss=0.5.ckpt", "last", "epoch=10-loss=0.5.ckpt"),
        ("checkpoint-500/ checkpoint-1000/ tmp-checkpoint-1500/", "last", "checkpoint-1000"),
        ("model.safetensors checkpoint-500/", 500, "checkpoint-500"),
        ("model_20.pt model_100.pt optimizer_100.pt model_200.pt.tmp", "last", "model_100.pt"),
        ("model_1.safetensors model_10.safetensors", "last", "model_10.safetensors"),
        ("step-00000001/manifest.json step-00000002/", "last", "step-00000001"),
        ("elastic.pt s1.pt", "last", "s1.pt"),
        ("model_0004999.pth model_final.pth", "last", "model_final.pth"),
        ("final_layer_1.pt layer_2.pt", "last", "layer_2.pt"),
        ("step_500.pt step_1.5k.pt step_1k.pt", "last", "step_1.5k.pt"),
        ("iter_500k.pt iter_1M.pt", 1_000_000, "iter_1M.pt"),
        ("model.9.pt model.10.pt", "last", "model.10.pt"),
        ("opt-125m.pt opt_125.pt", "last", "opt-125m.pt"),
        ("s9.ckpt s10.ckpt", np.int64(9), "s9.ckpt"),
        ("checkpoint_9.tar s10.ckpt", "checkpoint_9.tar", "checkpoint_9.tar"),
        ("checkpoints/a.ckpt b.ckpt", "checkpoints/a.ckpt", "checkpoints/a.ckpt"),
        ("checkpoint-5/model.safetensors checkpoint-6/", "checkpoint-5/", "checkpoint-5"),
        ("version_1/model.pkl version_1/a.pt version_2/a.pt", "model.pkl", "version_1/model.pkl"),
        ("weights.pt notes.txt", "last", "weights.pt"),
        (
            "best-epoch=9-step=900.ckpt best-epoch=10-step=1000.ckpt s2000.ckpt",
            "best",
            "best-epoch=10-step=1000.ckpt",
        ),
        ("model_best.pth.tar checkpoint.pth.tar", "best", "model_best.pth.tar"),
        ("s010000.ckpt s110000.ckpt", 10000, "s010000.ckpt"),
        ("e003-s001200.ckpt e1200-s000003.ckpt", "0001200", "e003-s001200.ckpt"),
        ("epoch_3-step_50.ckpt epoch_50-step_500.ckpt", "50", "epoch_3-step_50.ckpt"),
        ("a[1].ckpt a1.ckpt", "a[1]", "a[1].ckpt"),
        ("e2-s9.ckpt e2-s10.ckpt e3-s11.ckpt", "e2-*", "e2-s10.ckpt"),
        ("checkpoints/s1.ckpt hparams.yaml", "last", "checkpoints/s1.ckpt"),
        (
            "lightning_logs/version_2/checkpoints/s9.ckpt lightning_logs/version_11/ "
            "lightning_logs/version_10/checkpoints/s1.ckpt",
            "last",
            "lightning_logs/version_10/checkpoints/s1.ckpt",
        ),
    ],
)
def test_names(names, which, expected):
    make(names)
    assert find(ROOT, which) == ROOT / expected


@pytest.mark.parametrize("which", ["best", 3, "final", "*.pth"])
def test_no_match_lists_what_is_there(which):
    make("s10.ckpt e3-s9.ckpt")
    with pytest.raises(FileNotFoundError, match=r"e3-s9\.ckpt, s10\.ckpt"):
        find(ROOT, which)


def test_it_does_not_guess():
    make("gan/G_100.pth gan/D_100.pth zoo/resnet18.pth zoo/resnet50.pth empty/notes.txt")
    with pytest.raises(CheckpointError, match=r"D_100\.pth, G_100\.pth"):
        find(ROOT / "gan")
    with pytest.raises(FileNotFoundError, match=r"resnet18\.pth, resnet50\.pth"):
        find(ROOT / "zoo")
    with pytest.raises(FileNotFoundError, match=r"several folders.*gan, zoo"):
        find(ROOT)
    with pytest.raises(FileNotFoundError, match=r"no checkpoints.*notes\.txt"):
        find(ROOT / "empty")


@pytest.mark.parametrize("which", [True, None, 1.5, -1, ""])
def test_a_wrong_choice(which):
    with pytest.raises((TypeError, ValueError), match="Expected 'last'"):
        find(".", which)


def test_the_best_that_the_trainer_of_transformers_recorded():
    from transformers import TrainerState

    make("checkpoint-500/ checkpoint-1000/ checkpoint-1500/")
    for step, best in [(500, 500), (1000, 1000), (1500, 1000)]:
        state = TrainerState(global_step=step, best_model_checkpoint=f"moved/checkpoint-{best}")
        state.save_to_json(ROOT / f"checkpoint-{step}/trainer_state.json")
    assert find(ROOT, "best") == ROOT / "checkpoint-1000"
    with pytest.raises(FileNotFoundError, match="checkpoint-1500 holds no checkpoints"):
        sr.load_weights(ROOT)


def test_the_last_version():
    assert find_last_version(ROOT) is None
    make("version_2/last.ckpt version_2/best-s5.ckpt version_10/a/b/c/last.ckpt version_11/")
    make("version_12_old/last.ckpt version_13 run.7/last.ckpt runs8/last.ckpt")
    assert find_last_version(ROOT) == 10
    assert find_last_version(ROOT, cp=None) == 11
    assert find_last_version(ROOT, cp="best") == find_last_version(ROOT, cp="005") == 2
    assert find_last_version(ROOT, cp=6) is None
    assert find_last_version(ROOT, prefix="run.") == 7


def test_finding_does_not_import_torch():
    make("s1.ckpt")
    code = "import sys, steadyrun as sr; sr.checkpoint.find('.'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
def test_with_lightning():
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class System(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.net = Net()

        def training_step(self, batch):
            self.log("distance", float(abs(self.current_epoch - 1)))
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr)

    every = ModelCheckpoint(save_top_k=-1, save_last=True)
    best = ModelCheckpoint(filename="best-{epoch}", monitor="distance", save_top_k=3)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=11,
        callbacks=[every, best, EMAWeightAveraging(decay=0.9)],
        logger=CSVLogger("."),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    system = System(OmegaConf.create({"lr": 0.1}))
    trainer.fit(system, torch.utils.data.DataLoader(torch.randn(4, 3), 4))

    assert find_last_version("lightning_logs") == 0
    assert find(".").samefile(every.last_model_path)
    assert find(".", "best").samefile(best.best_model_path)
    assert find(".", "epoch=*").name == find(".", 11).name == "epoch=10-step=11.ckpt"
    # The callback leaves the average in the module when training ends.
    assert_same(sr.load_weights(".", Net(), name="ema", prefix="net."), system.net.state_dict())
    live = torch.load(best.best_model_path, weights_only=False)["current_model_state"]
    assert_same(sr.load_weights(".", at="best"), live)
