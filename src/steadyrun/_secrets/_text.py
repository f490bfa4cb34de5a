"""Where a text gives a secret away by itself: in a URL, or after its name."""

from __future__ import annotations

import re
from collections.abc import Iterator

from steadyrun._secrets._names import is_secret

Span = tuple[int, int]

# The user too, which may be the key's id or the token itself; but `ssh://git@host` holds none.
_LOGIN = re.compile(
    r"""(?:(?<=http)|(?<=https))://([^\s/?#"':@]+)@(?![^\s/"']*@)
      | ://([^\s/?#"':\[]*:(?!\d*/)[^\s"@]*(?:@[^\s/?"'@]*)*)@""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""\?[^\s"'#<>?]*=[^\s"'#<>]*""")
_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&]+)")
_SIGNATURE = re.compile(r"(?i)sig|(x-\w+-)?signature")
# A signed URL is renewed as a whole, with its dates and its key's id.
_OF_A_SIGNATURE = re.compile(
    r"(?i)sig|signature|x-(amz|goog)-.*|expires|policy|key-pair-id|\w+access\w*id|s[et]|sk\w+"
)

# From a word that may be part of a secret's name, which is quick to search for, to its value.
_NAME_END = re.compile(
    r"""(?i)((?:auth|cookie|cred|hook|jwt|key|pa[st]|pwd|secret|token)[\w.-]{,40})"""
    r"""(=|["']: ?|: | )"""
)
_NAME_START = re.compile(r"(?<![\w.-])[\w.-]*$")
_VALUE = re.compile(
    r"""'([^'\n]*)' | "([^"\n]*)" | ((?:(?:Bearer|Basic|Token)\ )?[^\s"'&;,)\]}]+)""", re.VERBOSE
)
_WORD = re.compile(r"([^\W\d_]{,15}|[\d.]{,11})\W*")
_BEARER = re.compile(r"Bearer ((?![A-Za-z]{,11}\b)[\w.~+/=-]{8,})")


def secret_spans(text: str) -> Iterator[Span]:
    """In no order, and perhaps overlapping."""
    for pattern in (_LOGIN, _BEARER):
        yield from (match.span(match.lastindex or 0) for match in pattern.finditer(text))
    for query in _QUERY.finditer(text):
        parameters = list(_PARAMETER.finditer(text, *query.span()))
        if any(_SIGNATURE.fullmatch(each[1]) for each in parameters):
            yield from (each.span(2) for each in parameters if _OF_A_SIGNATURE.fullmatch(each[1]))
    for end in _NAME_END.finditer(text):
        start = _NAME_START.search(text[max(end.start() - 80, 0) : end.start()])
        name, link = (start[0] if start else "") + end[1], end[2]
        if link == " " and (not name.startswith("--") or text.startswith("-", end.end())):
            continue
        if found := _VALUE.match(text, end.end()):
            value = found[group := found.lastindex or 0]
            is_prose = link == ": " and group == 3 and _WORD.fullmatch(value)
            if is_secret(name, value) and not is_prose:
                yield found.span(group)
