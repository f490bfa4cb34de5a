"""What differs from the stored run, and whether that is allowed."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._changes._rule import (
        UNSET,
        Change,
        changes_between,
        differ,
        is_allowed,
        refusal,
        refuse_unless_allowed,
        unexplained,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__)
