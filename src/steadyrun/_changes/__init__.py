"""What differs from the stored run, and whether that is allowed."""

from steadyrun._changes._rule import (
    UNSET,
    Change,
    changes_between,
    is_allowed,
    refusal,
    refuse_unless_allowed,
    unexplained,
)
