"""Files on other machines."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.remote._fetch import fetch
    from steadyrun.remote._transfer import transfer
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["fetch"]
