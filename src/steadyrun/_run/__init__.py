"""`Run`: turns a hand-written loop into calls on a session."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._run._run import Run, open_session
else:
    __getattr__, __dir__ = lazy_names(__name__)
