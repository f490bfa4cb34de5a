"""sr.transformers.train with PEFT, the Trainer's subclasses and workers."""

import pytest
import transformers

import steadyrun as sr
from tests.trainers.language import WORDS, arguments, gpt, sentence, summary
from tests.trainers.resuming import Noisy, assert_resumes

pytestmark = pytest.mark.slow


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0"
    )


def test_sft_with_lora_stores_only_what_trains(tmp_path):
    import datasets
    import peft
    import trl

    texts = [" ".join(f"w{(i * n) % 15 + 1}" for n in range(3 + i % 4)) for i in range(8)]

    def job(run):
        options = {"max_steps": 6, "logging_steps": 3, "bf16": False, "loss_type": "nll"}
        trainer = trl.SFTTrainer(
            gpt(),
            arguments(trl.SFTConfig, max_length=16, **options),
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["c_attn"]),
        )
        return summary(trainer, sr.transformers.train(run, trainer))

    seen, _ = assert_resumes(job, tmp_path, [2, 4])
    assert seen["history"][0].keys() >= {"mean_token_accuracy", "num_tokens"}
    stored = sr.checkpoint.load(sr.checkpoint.find(tmp_path / "whole"))["model"]
    assert stored and all("lora_" in key for key in stored)


def test_seq2seq_with_generation_and_workers(tmp_path):
    def job(run):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
        options = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 6}
        options |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        trainer = transformers.Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config),
            arguments(transformers.Seq2SeqTrainingArguments, eval_strategy="epoch", **options),
            train_dataset=Noisy(6, sentence),
            eval_dataset=Noisy(2, sentence),
            compute_metrics=lambda made: {"mean": made.predictions.mean()},
        )
        return summary(trainer, sr.transformers.train(run, trainer))

    assert_resumes(job, tmp_path, [4])
