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
)

_CERTAIN = re.compile(
    rf"""(^|_)(
        ( [a-z]*pass(word|wd|phrase)s?
        | ({_SERVICE}|{_PURPOSE})_?(keys?|token|pass|pwd|pat)
        | (key|token)_({_SERVICE}) )(_|$)
      | ( secrets? | credentials? | creds | authorization | cookies? | webhook(_url)?
        | (api|access|auth)_tokens | (keys|tokens)_({_SERVICE}) )$
    ) | ^pass$""",
    re.VERBOSE,
)
# `api_key_file` and `password_env` say where one is.
_ABOUT = re.compile(r"_(dir|env|field|file|filename|header|length|name|path|type|var|variable)$")
_TOKEN = re.compile(r"(^|_)(token|auth|jwt|pwd)$")
_KEY = re.compile(r"(^|_)key$")
_ORDINARY = re.compile(rf"(^|_)(({_VOCABULARY})_token|(cache|data|hash|model|public|run)_key)$")

_NO_SECRET = re.compile(r"(?is)|none|null|true|false|value|\?\?\?|\*\*\*|\$\{.*")
_LIKE_A_TOKEN = re.compile(r"(?![<\[/])(?![A-Za-z]{,11}$)(\w+ )?[!-~]{8,}")
_LIKE_A_KEY = re.compile(r"[\w-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}[\w+/=-]*")
_ANYTHING = re.compile(r"(?s).*")


def is_secret(name: str, value: object) -> bool:
    """`name` may be dotted, a flag or an environment variable."""
    shape = _shape(name)
    if shape is None:
        return False
    if type(value) is int:  # YAML made it one; `secret: 100` is more likely a size
        return shape is _ANYTHING and "passw" in name.lower()
    return (
        isinstance(value, str) and not _NO_SECRET.fullmatch(value) and bool(shape.fullmatch(value))
    )


def holds_secrets(name: str) -> bool:
    """Whether all the text beneath a mapping of this name is secret."""
    return _shape(name) is _ANYTHING


@functools.lru_cache(maxsize=4096)
def _shape(name: str) -> re.Pattern[str] | None:
    """What a value must look like to be a secret under this name, if any can be."""
    parent, _, leaf = name.rpartition(".")
    words = _words(leaf)
    if len(words) == 1 and not _CERTAIN.search(words[0]):  # `wandb.key`, `tokens.hf`
        above = _words(parent)[-1:]
        words = words if _CERTAIN.search("_".join(above)) else above + words
    joined = "_".join(words)
    if _ABOUT.search(joined) or _ORDINARY.search(joined):
        return None
    shapes = {_CERTAIN: _ANYTHING, _TOKEN: _LIKE_A_TOKEN, _KEY: _LIKE_A_KEY}
    return next((shape for names, shape in shapes.items() if names.search(joined)), None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
