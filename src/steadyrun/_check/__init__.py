"""Running a user's script on trial, in a scratch folder. This imports no torch.

`check` kills and resumes it, and compares the bits; its part inside the script is `_probe`.
`replay` takes a step of a stored run again; its part inside the script is `_inspector`.
"""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._check._advice import for_failure, listing
    from steadyrun._check._check import Settings, check_script
    from steadyrun._check._replay._history import Comparison
    from steadyrun._check._replay._past import NoSuchStepError
    from steadyrun._check._replay._replay import Replay, Request
    from steadyrun._check._replay._report import BadInput, BadModule, Report, Samples
    from steadyrun._check._result import Covered, Result
    from steadyrun._check._script import ScriptError
    from steadyrun._check._trace import Trace
else:
    __getattr__, __dir__ = lazy_names(__name__)
