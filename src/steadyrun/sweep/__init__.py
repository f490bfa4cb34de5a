"""What `steadyrun sweep` does. It has no public Python names, and imports no torch."""

__all__: list[str] = []
