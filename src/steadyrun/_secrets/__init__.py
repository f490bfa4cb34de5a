"""Keeping credentials out of all that is stored or printed. docs/config.md has the rules."""

from steadyrun._secrets._hide import (
    hide,
    hide_command,
    hide_data,
    hide_in_tracebacks,
    hide_known,
    hide_settings,
)
from steadyrun._secrets._names import is_secret
