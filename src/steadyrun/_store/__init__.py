"""Where a copy of a run can lie: a folder, a host over ssh, or a bucket. This imports no torch."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._store._address import is_remote, open_store
    from steadyrun._store._folder import FolderStore
    from steadyrun._store._rsync import check_host, rsync_copy
    from steadyrun._store._ssh import SshStore
    from steadyrun._store._store import (
        TRANSIT,
        TURN,
        Advance,
        Conflict,
        Progress,
        Stat,
        Store,
        Stretch,
        folders_above,
        unwatched,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__)
