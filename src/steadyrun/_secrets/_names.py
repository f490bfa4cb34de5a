"""Which names are those of secrets.

A hidden setting can change unnoticed, so `eos_token` and `image_key` matter as much as `api_key`.
"""

from __future__ import annotations

import functools
import re

_SERVICE = (
    "anthropic|aws|azure|clearml|cohere|comet|discord|gcp|gemini|gh|git|github|gitlab|google|groq"
    "|hf|hub|huggingface|hugging_face|kaggle|mlflow|neptune|openai|openrouter|slack|telegram|wandb"
)
_PURPOSE = (
    "access|account|api|auth|bearer|db|encryption|licen[cs]e|mysql|oauth|private|proxy|refresh"
    "|secret|security|signing|smtp|subscription"
)
_VOCABULARY = (
    "action|answer|assistant|audio|begin|blank|bos|boi|class|cls|concept|context|control|decoder"
    "|delimiter|end|eod|eoi|eol|eom|eos|eot|false|first|image|img|init|initializer|input|instance"
    "|label|lang|language|last|mask|middle|modifier|negative|new|next|oov|output|pad|padding|patch"
    "|per|placeholder|positive|prefix|prompt|query|response|sentinel|sep|separator|sos|special"
    "|start|stop|suffix|target|task|text|think|trigger|true|unk|unknown|video|vision|word"
    "|col|global|local|pixel|region|row|speech|system|tile|time|tool"
)

# The patterns are compiled only when a name has one of these in it, to keep `steadyrun ls` quick.
HINTS = "auth|cookie|cred|hook|jwt|key|pass|pat(?![hci])|pwd|secret|token"
_CERTAIN = rf"""(?x)(^|_)(
        ( [a-z]*pass(word|wd|phrase)s?
        | ({_SERVICE}|{_PURPOSE})_?(keys?|token|pass|pwd|pat)
        | (key|token)_({_SERVICE}) )(_|$)
      | ( secrets? | credentials? | creds | authorization | cookies? | webhook(_url)?
        | (api|access|auth)_tokens | (keys|tokens)_({_SERVICE}) )$
    ) | ^pass$"""
# `api_key_file` and `password_env` say where one is.
_ABOUT = r"_(dir|env|field|file|filename|header|length|name|path|type|var|variable)$"
_TOKEN = r"(^|_)(token|auth|jwt|pwd)$"
_KEY = r"(^|_)key$"
_ORDINARY = rf"(^|_)(({_VOCABULARY})_token|(cache|data|hash|model|public|run)_key)$"

_NO_SECRET = r"(?is)|none|null|true|false|value|\?\?\?|\*\*\*|\$\{.*"
_LIKE_A_TOKEN = r"(?![<\[/])(?![A-Za-z]{,11}$)(\w+ )?[!-~]{8,}"
_LIKE_A_KEY = r"[\w-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}[\w+/=-]*"
_ANYTHING = r"(?s).*"


def is_secret(name: str, value: object) -> bool:
    """`name` may be dotted, a flag or an environment variable."""
    shape = _shape(name)
    if shape is None:
        return False
    if type(value) is int:  # YAML made it one; `secret: 100` is more likely a size
        return shape == _ANYTHING and "passw" in name.lower()
    return (
        isinstance(value, str)
        and not re.fullmatch(_NO_SECRET, value)
        and bool(re.fullmatch(shape, value))
    )


def holds_secrets(name: str) -> bool:
    """Whether all the text beneath a mapping of this name is secret."""
    return _shape(name) == _ANYTHING


@functools.lru_cache(maxsize=4096)
def _shape(name: str) -> str | None:
    """What a value must look like to be a secret under this name, if any can be."""
    if not re.search(HINTS, name.lower()):
        return None
    parent, _, leaf = name.rpartition(".")
    words = _words(leaf)
    if len(words) == 1 and not re.search(_CERTAIN, words[0]):  # `wandb.key`, `tokens.hf`
        above = _words(parent)[-1:]
        words = words if re.search(_CERTAIN, "_".join(above)) else above + words
    joined = "_".join(words)
    if re.search(_ABOUT, joined) or re.search(_ORDINARY, joined):
        return None
    shapes = {_CERTAIN: _ANYTHING, _TOKEN: _LIKE_A_TOKEN, _KEY: _LIKE_A_KEY}
    return next((shape for names, shape in shapes.items() if re.search(names, joined)), None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
