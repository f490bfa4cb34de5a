"""Tables, curves and pages about runs, for the command. Nothing here imports torch."""

__all__: list[str] = []
