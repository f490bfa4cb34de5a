"""Other tools' checkpoints, read as outlines: no code from them runs, and no tensor is read early.

This file imports nothing, so that `_layout` can be used without torch.
"""
