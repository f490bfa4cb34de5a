import torch
from torch import nn


class Net(nn.Module):
    """Buffers sit between its parameters, and several of those have one shape."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 2)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            nn.init.normal_(tensor)

    def forward(self, x):
        return self.head(self.norm(self.body(x)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.out = nn.Linear(3, 5, bias=False)
        self.out.weight = self.embed.weight


def stepped_adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 3)).square().sum().backward()
    optimizer.step()
    return optimizer


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def flip_bit(path, data):
    """Damage the place in a file that holds the tensor `data`."""
    content = bytearray(path.read_bytes())
    content[content.index(data.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)


def tiny_llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)
