"""A shuffled stream from Hugging Face `datasets`."""

import datasets
import torch
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr


def tokenize(row):
    return {"ids": torch.tensor(list(row["text"].encode()))}


# In place of datasets.load_dataset(name, split="train", streaming=True).
texts = datasets.Dataset.from_dict({"text": [f"{n:03} squared is {n * n:06}" for n in range(240)]})
stream = texts.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=50)
stream = stream.map(tokenize, remove_columns="text")

with sr.Run("runs/stream") as run:
    model = nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 256)).to(run.device)
    opt = torch.optim.AdamW(model.parameters(), 1e-2)
    # The stream is not tracked, so a resume replays it. Its own state omits the shuffle buffer.
    run.track(model=model, opt=opt)

    for batch in run.steps(DataLoader(stream, 8, num_workers=2), epochs=3):
        ids = batch["ids"].to(run.device)
        loss = nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)
