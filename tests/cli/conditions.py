"""Runs with awkward settings, and conditions on which `--where` and the report must agree."""

import math
import random

from tests.cli.runs import train

CONFIGS = {
    "a": {"optim": {"lr": 0.1}, "v": 1, "note": "two words", "loss": "mse", "step": "x"},
    "b": {"optim": {"lr": 1e-3}, "v": True, "note": "a lr=3", "loss": "huber", "id": 2**63 + 1},
    "c": {"optim": {"lr": 0.01}, "v": "1", "note": "ViT-B[16]", "id": 2**63, "my key": None},
    "d": {"optim": {"lr": 1}, "v": [1, {"k": math.nan}], "note": "😀*", "__proto__": -math.inf},
}
SHARED = {"data": "digits", "epochs": 8, "enc": {"depth": 2}, "dec": {"depth": 3}}

# The runs that pass, or None for a condition that is refused.
CASES = {
    **dict.fromkeys(["lr<0.01", "lr < 0.01", " optim.lr<=1e-3 ", "config.lr==0.001"], "b"),
    **dict.fromkeys(
        ["lr=1", "lr=1.0", "lr=0x1", "lr=0b1", "lr=+0_1", "lr>.5", "lr\xa0=\u20031"], "d"
    ),
    **dict.fromkeys(["data=digits", "data=d*", "epochs>=8", "enc.depth=2", "age<1e6"], "abcd"),
    **dict.fromkeys(["data=mnist", "data!=digits", "epochs<8", "data=DIGITS", "data<1"], ""),
    "best>0.9": "cd",
    "acc<=0.25": "a",
    "run.seed=1": "b",
    "seed>1": "cd",
    "status!=finished": "d",
    "status=f*": "abcd",
    "progress<1": "d",
    "dir=runs/[!a-b]": "cd",
    "step=10": "abc",
    "config.step=x": "a",
    "loss=mse": "a",
    "loss!=mse": "bcd",
    "metrics.loss<inf": "abd",
    "metrics.loss=nan": "c",
    "metrics.loss!=.NaN": "abd",
    "v=1": "ac",
    "v=1.0": "a",
    'v="1"': "c",
    "v=yes": "b",
    "v>0": "a",
    'v=[1.0, {"k": NaN}]': "cd",  # as a glob, it also matches the text "1"
    "id=9223372036854775809": "b",
    "id>9223372036854775808": "b",
    "id=9223372036854775808.0": "c",
    "my key=": "c",
    "my key!=null": "abd",
    "__proto__=-Infinity": "d",
    "note=two words": "a",
    "note=a lr=3": "b",
    'note="a lr=3" ': "b",
    "note=ViT-B[16]": "c",
    "note=*[[]1[]6]?": "c",
    "note=?[*]": "d",
    "note=[z-a]*": "",
    "note=" + "*?" * 40 + "x": "",
    "lr>0.001 status=finished": "ac",
    "note=two words and lr == 0.1 v!=2": "a",
    **dict.fromkeys(
        ["lr<", "lr<fast", "lr<true", "lr<0.1x", "lr=<1", "lr<1 2", "<1", " =1", "="], None
    ),
    **dict.fromkeys(["lrr=1", "LR=1", "depth=2", "constructor=1", "lr=1 widht=2"], None),
    **dict.fromkeys(["status=done", "status=", "status<1"], None),
}


def make_runs(root):
    for seed, (name, config) in enumerate(CONFIGS.items()):
        accuracy = [0.25, 0.9, 0.95, 1][seed]
        faults = {"c": {"nan_from": 9}, "d": {"fail_at": 9}}.get(name, {})
        train(root / name, SHARED | config, seed=seed, acc=(0, accuracy), **faults)
    return root


def random_conditions(count):
    """Mostly nonsense, put together from whatever has a meaning in a number, a glob or JSON."""
    choose = random.Random(0)
    names = ["lr", "v", "note", "note", "id", "dir", "status", "best", "my key", "metrics.loss"]
    signs = ["=", "=", "==", "!=", "<", ">=", " = "]
    parts = [*'01*?*[]!-+._e"\\^, aV😀{}', "0x", "null", "on", "nan", "inf", "[a-z]", " v=", " lr<"]
    for _ in range(count):
        word = "".join(choose.choices(parts, k=choose.randint(1, 5)))
        yield choose.choice(names) + choose.choice(signs) + word
