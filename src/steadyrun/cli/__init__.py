"""The `steadyrun` command. Its flags and JSON keys are public; its Python names are not."""

from steadyrun.cli._app import main as main

__all__: list[str] = []
