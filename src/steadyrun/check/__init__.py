"""`steadyrun check`: kill a script, resume it, and compare the bits. This imports no torch.

The part that runs inside the script is `steadyrun.run._probe`.
"""

__all__: list[str] = []
