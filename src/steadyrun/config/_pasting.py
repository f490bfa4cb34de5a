"""What to say of a syntax error that copying and pasting has caused."""

import re


def pasting_hint(text: str, line: int) -> str:
    """What copying and pasting left on this line or the one before, counted from 1, if anything."""
    lines = re.split("\r\n?|\n", text)[max(line - 2, 0) : line]
    if any(each.lstrip().startswith("```") for each in lines):
        return "Remove the ``` lines of the Markdown code block."
    if any(each.startswith(("<<<<<<<", "=======", ">>>>>>>")) for each in lines):
        return "Resolve the merge conflict."
    if any("\xa0" in each for each in lines):
        return "Retype the no-break spaces on this line or the one before."
    return ""
