# %% [markdown]
# A notebook, in the cell format that VS Code and Jupytext open. Interrupt the training cell
# whenever you like: it finishes its step and saves. Run the cell again, and it goes on.

# %%
import torch
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr

sr.seeding.set_seed(0)  # so that a restarted kernel makes the same data
loader = DataLoader(torch.randn(256, 8), 32, shuffle=True)

# %%
with sr.Run("runs/notebook") as run:
    # Built in this cell, so that a new folder never starts from weights that were trained before.
    model = nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.1), nn.Linear(4, 8)).to(run.device)
    opt = torch.optim.Adam(model.parameters(), 0.01)
    run.track(model=model, opt=opt)

    for x in run.steps(loader, epochs=20):
        x = x.to(run.device)
        loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        opt.step()
        opt.zero_grad()
        run.log(loss=loss)

# %%
history = sr.read_metrics(run.dir)
print(f"{len(history)} steps, and a last loss of {history[-1]['loss']:.3f}")
