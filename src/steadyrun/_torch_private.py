"""Every use of torch's private API. `tests/test_torch_private.py` fails when one changes."""
