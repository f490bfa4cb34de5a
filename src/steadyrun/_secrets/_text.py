"""Where a text gives a secret away by itself: in a URL, or after its name."""

from __future__ import annotations

import re
from collections.abc import Iterator

from steadyrun._secrets._names import HINTS, is_secret

Span = tuple[int, int]

# The user too, which may be the key's id or the token itself; but `ssh://git@host` holds none.
# A `Path` has only one slash after the scheme.
_LOGIN = r"""(?x)
    (?:(?<=http)|(?<=https))://?([^\s/?#"':@]+)@(?![^\s/"']*@)
  | (?:://|(?<=\w\w):/)([^\s/?#"':\[]*:(?!\d*/)[^\s"@]*(?:@[^\s/?"'@]*)*)@"""
_CURL_LOGIN = r"""\bcurl\b[^|;\n]*? (?:-u ?|--user[ =])["']?[^\s:"']*:([^\s"']+)"""
_BEARER = r"Bearer ((?![A-Za-z]{,11}\b)[\w.~+/=-]{8,})"

_QUERY = r"""\?[^\s"'#<>?]*=[^\s"'#<>]*"""
_SIGNATURE = r"(?i)[?&](sig|(x-\w+-)?signature)="
# A signed URL is renewed as a whole, with its dates and its key's id.
_OF_A_SIGNATURE = r"""(?ix)[?&]
    (?:sig|signature|x-(?:amz|goog)-[\w-]+|expires|policy|key-pair-id|\w+access\w*id|s[et]|sk[a-z]+)
    =([^&]+)"""

# From a word that may be part of a secret's name, which is quick to search for, to its value.
_NAME_END = rf"""(?i)((?:{HINTS})[\w.-]{{,40}})(=|["']: ?|: | )"""
_NAME_START = r"(?<![\w.-])[\w.-]*$"
_VALUE = r"""'([^'\n]*)'|"([^"\n]*)"|((?:(?:Bearer|Basic|Token) )?[^\s"'&;,)\]}]+)"""
_WORD = r"([^\W\d_]{,15}|[\d.]{,11})\W*"


def secret_spans(text: str) -> Iterator[Span]:
    """In no order, and perhaps overlapping."""
    for sign, pattern in (("@", _LOGIN), ("Bearer ", _BEARER), ("curl", _CURL_LOGIN)):
        if sign in text:
            yield from (match.span(match.lastindex or 0) for match in re.finditer(pattern, text))
    for query in re.finditer(_QUERY, text) if "?" in text else ():
        if re.search(_SIGNATURE, query[0]):
            parts = re.compile(_OF_A_SIGNATURE).finditer(text, *query.span())
            yield from (part.span(1) for part in parts)
    if "=" in text or ":" in text or "--" in text:
        yield from _after_names(text)


def _after_names(text: str) -> Iterator[Span]:
    for end in re.finditer(_NAME_END, text):
        start = re.search(_NAME_START, text[max(end.start() - 80, 0) : end.start()])
        name, link = (start[0] if start else "") + end[1], end[2]
        if link == " " and (not name.startswith("--") or text.startswith("-", end.end())):
            continue
        if found := re.compile(_VALUE).match(text, end.end()):
            value = found[group := found.lastindex or 0]
            is_prose = link == ": " and group == 3 and re.fullmatch(_WORD, value)
            if is_secret(name, value) and not is_prose:
                yield found.span(group)
