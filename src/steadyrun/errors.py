"""What steadyrun raises. A plainly wrong argument is a built-in `ValueError` or `TypeError`."""

__all__ = [
    "ChangeError",
    "CheckpointError",
    "CommandError",
    "ConfigError",
    "DamagedCheckpointError",
    "DivergedError",
    "FolderError",
    "LockedError",
    "MissingExtraError",
    "SaveError",
    "StateError",
    "SteadyrunError",
    "Stopped",
    "UsageError",
]


class SteadyrunError(Exception):
    """The base of steadyrun's errors. Each message names the place, the cause and the repair."""

    def __str__(self) -> str:
        from steadyrun._secrets import hide  # not before there is an error, for a quick import

        return hide(super().__str__())


class UsageError(SteadyrunError, RuntimeError):
    """A call came at the wrong time, or the ranks of a job disagree."""


class MissingExtraError(SteadyrunError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class CommandError(SteadyrunError, RuntimeError):
    """An external program could not be started, or failed."""


class ConfigError(SteadyrunError, ValueError):
    """A config file, an override or a sweep file is wrong."""


class ChangeError(SteadyrunError, ValueError):
    """A run was resumed with settings or objects that differ from the stored ones."""


class FolderError(SteadyrunError, RuntimeError):
    """A folder is not a run, is from a newer steadyrun, or cannot be read or written."""


class LockedError(FolderError):
    """Another live process is writing to the folder."""


class StateError(SteadyrunError, TypeError):
    """Some state cannot be stored in a checkpoint."""


class CheckpointError(SteadyrunError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class ChoiceError(CheckpointError):
    """The source is sound, and another `name`, `prefix`, `at` or `dtype` would work. Not public."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or altered."""


class DivergedError(SteadyrunError, FloatingPointError):
    """The weights have become NaN or infinite. The last healthy checkpoint stays."""


class SaveError(SteadyrunError, OSError):
    """A checkpoint could not be written."""


class Stopped(SystemExit):
    """A run saved and stopped before its end; the same command goes on from there.

    Uncaught, it ends the process with status 75, `EX_TEMPFAIL`.

    >>> Stopped("SIGTERM").code
    75
    """

    def __init__(self, reason: str = "stopped") -> None:
        super().__init__(75)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason

    def __reduce__(self) -> tuple[type["Stopped"], tuple[str]]:
        return type(self), (self.reason,)
