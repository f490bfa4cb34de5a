"""Save, load, find and export checkpoints, ours and other tools'."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun.checkpoint._checkpoints import Checkpoints, Save
    from steadyrun.checkpoint._choice import (
        choose_step,
        open_checkpoint,
        read_step,
        saving,
        steps_text,
        use_checkpoint,
    )
    from steadyrun.checkpoint._export import export
    from steadyrun.checkpoint._find import find, find_last_version
    from steadyrun.checkpoint._load import load
    from steadyrun.checkpoint._mirror._mirror import Mirror
    from steadyrun.checkpoint._peft import PeftAdapter, peft_adapter
    from steadyrun.checkpoint._reader import Into, Reader
    from steadyrun.checkpoint._recovery import committed, newest_readable
    from steadyrun.checkpoint._rewind import (
        rewind,
        rollback_candidates,
        rollback_target,
        rollback_text,
    )
    from steadyrun.checkpoint._series import remove_checkpoint
    from steadyrun.checkpoint._strip import strip_wrappers
    from steadyrun.checkpoint._weights import load_weights
    from steadyrun.checkpoint._wrappers import cleaner
    from steadyrun.checkpoint._writer import commit, save
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["export", "find", "find_last_version", "load", "save", "strip_wrappers"]
