"""Folders of transformers and PEFT, in and out."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import steadyrun as sr
from steadyrun.errors import CheckpointError
from tests.weights.models import assert_same, tiny_llama

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ADAPTERS = {
    "lora": ("LoraConfig", {"r": 2, "target_modules": ["q_proj"]}),
    "dora and a head": (
        "LoraConfig",
        {"r": 2, "target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["norm"]},
    ),
    "ia3": ("IA3Config", {"target_modules": ["k_proj"], "feedforward_modules": []}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}),
}


def base():
    torch.manual_seed(0)
    return tiny_llama()


def adapted(kind, seed, name="default", **changes):
    """The same base model each time, and an adapter that depends on the seed."""
    import peft

    config, options = ADAPTERS[kind]
    model = peft.get_peft_model(base(), getattr(peft, config)(**options | changes), name)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def logits(model):
    return model.eval()(input_ids=torch.arange(4)[None]).logits


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_folder_loads_strictly_and_exports_as_one(kind):
    trained, fresh = adapted(kind, 1), adapted(kind, 2, "other")
    trained.save_pretrained("saved", save_embedding_layers=kind == "lora")
    sr.load_weights("saved", nn.DataParallel(fresh))
    assert torch.equal(logits(fresh), logits(trained))
    sr.checkpoint.export("saved", "again")
    assert_same(sr.load_weights("again"), load_file("saved/adapter_model.safetensors"))
    assert Path("again/adapter_config.json").exists()


def run_with(**objects):
    with sr.Run("run") as run:
        run.track(**objects)
        list(run.steps(steps=1))


@pytest.mark.parametrize("mark", [lambda model: model, sr.trainable], ids=["whole", "trainable"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_export_of_a_run_loads_in_peft(kind, mark):
    import peft

    trained = adapted(kind, 1, "mine")
    nn.init.normal_(trained.get_base_model().model.layers[0].mlp.up_proj.weight.requires_grad_())
    run_with(model=mark(nn.DataParallel(trained)))
    sr.checkpoint.export("run", "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), "out")), logits(trained))
    assert not any("gate_proj" in key for key in load_file("out/adapter_model.safetensors"))


def test_the_export_of_a_part_and_of_its_average():
    import peft

    system = nn.ModuleDict({"lm": adapted("lora", 1), "head": nn.Linear(1, 1)})
    averaged, ema = logits(system["lm"]), sr.optim.EMA(system, decay=0.5)
    system["lm"].load_state_dict(adapted("lora", 2).state_dict())
    run_with(system=system, ema=ema, loss=nn.MSELoss())
    for name, expected in ((None, logits(system["lm"])), ("ema", averaged)):
        sr.checkpoint.export("run", "out", name=name, prefix="lm")
        assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), "out")), expected)
    assert_same(sr.load_weights(sr.checkpoint.export("run", "all")), system.state_dict())


def test_resized_embeddings_are_exported():
    import peft

    base().save_pretrained("base")
    first, second = (type(base()).from_pretrained("base") for _ in range(2))
    for model in (first, second):
        model.resize_token_embeddings(40, mean_resizing=False)
    trained = peft.get_peft_model(first, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    run_with(model=trained)
    loaded = peft.PeftModel.from_pretrained(second, sr.checkpoint.export("run", "out"))
    assert torch.equal(logits(loaded), logits(trained))


def test_an_adapter_that_peft_computes_is_not_exported_wrongly():
    import peft

    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    run_with(model=(model := peft.get_peft_model(base(), config)))
    model.save_pretrained("saved", save_embedding_layers=True)
    with pytest.raises(CheckpointError, match="from_pretrained"):
        sr.load_weights("saved", model, strict=False)
    with pytest.raises(CheckpointError, match=r"computes its prompt.*save_pretrained"):
        sr.checkpoint.export("run", "out")
    assert not Path("out").exists()


def test_an_adapter_of_other_layers_is_refused():
    adapted("lora", 1).save_pretrained("saved", save_embedding_layers=True)
    with pytest.raises(CheckpointError, match=r"missing \(2\).*v_proj.lora_A"):
        sr.load_weights("saved", adapted("lora", 2, target_modules=["q_proj", "v_proj"]))
    with pytest.raises(CheckpointError, match="No key matches"):  # though the embeddings do
        sr.load_weights("saved", adapted("lora", 2, target_modules=["v_proj"]), strict=False)


def test_an_adapter_beside_its_base_model_needs_a_name():
    base().save_pretrained("both")
    adapted("lora", 1).save_pretrained("both")
    with pytest.raises(CheckpointError, match="'model', 'adapter_model'"):
        sr.load_weights("both")


def test_an_old_bert_has_other_names_and_no_prefix():
    import transformers

    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=4, **SIZES)
    trained, fresh = (transformers.BertForSequenceClassification(config) for _ in range(2))
    old = {
        key.removeprefix("bert.").replace("LayerNorm.weight", "LayerNorm.gamma"): value
        for key, value in trained.state_dict().items()
    }
    save_file(old | {"embeddings.position_ids": torch.arange(4)}, "model.safetensors")
    sr.load_weights(".", nn.DataParallel(fresh))
    assert_same(fresh.state_dict(), trained.state_dict())
    save_file(old | {"encoder.layer.1.output.dense.bias": torch.ones(8)}, "model.safetensors")
    with pytest.raises(CheckpointError, match=r"unexpected \(1\): encoder.layer.1"):
        sr.load_weights(".", fresh)


@pytest.mark.parametrize("kind", ["tied", "renamed", "base model"])
def test_what_save_pretrained_wrote_loads_strictly(kind):
    import transformers

    config = transformers.ViTConfig(image_size=4, patch_size=2, **SIZES)
    make = (lambda: transformers.ViTModel(config)) if kind == "renamed" else tiny_llama
    trained, fresh = make(), make()
    trained.save_pretrained("saved")
    sr.load_weights("saved", fresh.model if kind == "base model" else fresh)
    assert_same(fresh.state_dict(), trained.state_dict())
