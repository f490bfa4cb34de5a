"""`steadyrun check`: kill a script, resume it, and compare the bits. This imports no torch.

The part that runs inside the script is `_probe`.
"""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._check._advice import listing
    from steadyrun._check._check import Settings, check_script
    from steadyrun._check._result import Covered, Result
    from steadyrun._check._trace import Trace
else:
    __getattr__, __dir__ = lazy_names(__name__)
