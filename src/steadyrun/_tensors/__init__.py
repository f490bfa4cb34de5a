"""Tensors to bytes and back: snapshot, stage, write, fill."""

from steadyrun._lazy import lazy_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from steadyrun._tensors._dtypes import READ_AS
    from steadyrun._tensors._files import Content, History, Written, hash_leaves, write_leaves
    from steadyrun._tensors._fill import Transfer, fill, transfers
    from steadyrun._tensors._fingerprint import fingerprint
    from steadyrun._tensors._memory import (
        blocks,
        dtype_name,
        dtype_named,
        is_lazy,
        is_sharded,
        local_part,
        raw_bytes,
        wait_for_gpus,
        whole,
    )
    from steadyrun._tensors._sharing import Offer, balanced, choose_writers, lay_out
    from steadyrun._tensors._snapshot import Leaf, Snapshot, take_snapshot
    from steadyrun._tensors._staging import Staging
else:
    __getattr__, __dir__ = lazy_names(__name__)
