"""`steadyrun replay`: take one step of a run again, and look inside. This imports no torch.

The part that runs inside the script is `_inspector`.
"""
