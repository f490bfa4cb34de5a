"""Logging and printing that know about ranks."""

import contextlib
import logging
import os
import sys
import threading
from typing import Any, TextIO

from steadyrun import dist
from steadyrun._secrets import hide
from steadyrun.paths import ensure_parent

__all__ = ["color", "debug", "get_logger", "info", "rank_zero_print", "set_level", "warn"]

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "silent": logging.CRITICAL + 1,
}
_FORMAT = "%(asctime)s %(levelname)s %(message)s"

_level = logging.INFO
_outputs: dict[str, "_Output"] = {}
_lock = threading.Lock()


class _RankFilter(logging.Filter):
    """Asks for the rank at each record, since loggers are often made before the group is."""

    all_ranks = False

    def filter(self, record: logging.LogRecord) -> bool:
        if hasattr(record, "steadyrun_rank") or dist.get_world_size() == 1:
            return True
        rank = dist.get_rank()
        if self.all_ranks or record.levelno >= logging.ERROR:
            record.steadyrun_rank = rank  # the filter meets a record once for each handler
            record.msg = f"[rank {rank}] {record.msg}"
            return True
        return rank == 0


def _hide_secrets(record: logging.LogRecord) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # a wrong format, which the handler reports
        if (hidden := hide(message := record.getMessage())) != message:
            record.msg, record.args = hidden, ()
    return True


class _Output(logging.Handler):
    """Writes a logger's records to the terminal, and hands them to the handlers above it.

    Plain propagation would show each line twice wherever the root logger writes to the terminal
    too, as under Hydra. None at all would keep the lines out of Hydra's log file.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.logger = logger
        self.terminal = True
        self.ranks = _RankFilter()
        self.files: dict[str, logging.Handler] = {}
        self.line_format = _FORMAT
        self.datefmt: str | None = None
        self.addFilter(self.ranks)  # for the records of child loggers

    def apply_formats(self) -> None:
        self.setFormatter(logging.Formatter(self.line_format, self.datefmt or "%H:%M:%S"))
        dated = logging.Formatter(self.line_format, self.datefmt or "%Y-%m-%d %H:%M:%S")
        for file in self.files.values():
            file.setFormatter(dated)

    def emit(self, record: logging.LogRecord) -> None:
        if self.terminal:
            try:
                sys.stderr.write(self.format(record) + "\n")  # looked up now: rich swaps it
                sys.stderr.flush()
            except Exception:
                self.handleError(record)
        served = {_destination(handler) for handler in self.logger.handlers}
        ancestor = self.logger.parent
        while ancestor:
            for handler in ancestor.handlers:
                if _destination(handler) not in served and record.levelno >= handler.level:
                    served.add(_destination(handler))
                    handler.handle(record)
            ancestor = ancestor.parent if ancestor.propagate or ancestor.name in _outputs else None


def _destination(handler: logging.Handler) -> object:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    standard = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    on_terminal = getattr(handler, "stream", handler) in standard
    if on_terminal or isinstance(handler, _Output) or type(handler).__name__ == "RichHandler":
        return _Output
    return handler


def get_logger(
    name: str | None = None,
    file: str | os.PathLike[str] | None = None,
    *,
    terminal: bool | None = None,
    all_ranks: bool | None = None,
    format: str | None = None,
    datefmt: str | None = None,
) -> logging.Logger:
    """A standard logger that writes to stderr and, if given, appends to `file`.

    Without a name it is steadyrun's own logger, whose lines a `Run` keeps in `log.txt`. Only rank 0
    speaks, unless `all_ranks`; errors from any rank are shown, with that rank. `terminal=False`
    leaves only the file. Asking again returns the same logger and changes only the settings given.

    Each line is written once, also when Hydra or `logging.basicConfig` has set up the root logger:
    the root's files get the line, and its terminal handlers do not.

    >>> log = get_logger("train", "train.log", terminal=False, format="%(levelname)s %(message)s")
    >>> log.info("epoch %d", 3)
    >>> with open("train.log") as file:
    ...     print(file.read(), end="")
    INFO epoch 3
    """
    if format is not None:
        logging.Formatter(format)  # refuses a bad format before anything has changed
    logger = logging.getLogger(name or "steadyrun")
    settings = (file, terminal, all_ranks, format, datefmt)
    if _outputs.get(logger.name) in logger.handlers and all(s is None for s in settings):
        return logger  # without the lock, which a forked worker may have inherited as held
    with _lock:
        if logger.name not in _outputs:
            _outputs[logger.name] = _Output(logger)
            logger.setLevel(logger.level or _level)
            logger.propagate = False
            if logger.name == "steadyrun":
                logger.addFilter(_hide_secrets)
        output = _outputs[logger.name]
        logger.addFilter(output.ranks)
        logger.addHandler(output)
        if file is not None:
            path = os.path.realpath(ensure_parent(file))
            if output.files.get(path) not in logger.handlers:
                output.files[path] = logging.FileHandler(path, "a", "utf-8", errors="replace")
                output.files[path].addFilter(output.ranks)
                logger.addHandler(output.files[path])
        if terminal is not None:
            output.terminal = terminal
        if all_ranks is not None:
            output.ranks.all_ranks = all_ranks
        output.line_format = format or output.line_format
        output.datefmt = datefmt or output.datefmt
        output.apply_formats()
    return logger


def set_level(level: str) -> None:
    """Set the level of every logger from `get_logger`, now and later.

    It is one of `debug`, `info`, `warn`, `warning`, `error` and `silent`, in any letter case.

    >>> set_level("SILENT")
    >>> get_logger().isEnabledFor(logging.ERROR)
    False
    >>> set_level("info")
    """
    global _level
    if not isinstance(level, str) or level.lower() not in _LEVELS:
        raise ValueError(f"{level!r} is not a log level. Use one of: {', '.join(_LEVELS)}.")
    with _lock:
        _level = _LEVELS[level.lower()]
        for output in _outputs.values():
            output.logger.setLevel(_level)


def debug(msg: object, *args: object, prefix: str = "") -> None:
    """Log `prefix + msg % args` on rank 0, if `set_level("debug")` was called.

    >>> debug("batch shape %s", (64, 3), prefix="[data] ")
    """
    _log(logging.DEBUG, msg, args, prefix)


def info(msg: object, *args: object, prefix: str = "") -> None:
    """Log `prefix + msg % args` on rank 0.

    >>> info("%d samples", 1797, prefix="[data] ")
    """
    _log(logging.INFO, msg, args, prefix)


def warn(msg: object, *args: object, prefix: str = "") -> None:
    """Log `prefix + msg % args` as a warning on rank 0.

    >>> warn("%d files are empty", 2, prefix="[data] ")
    """
    _log(logging.WARNING, msg, args, prefix)


def _log(level: int, msg: object, args: tuple[object, ...], prefix: str) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be text, such as '[data] ' or '', but is {prefix!r}.")
    if dist.is_main_process():
        literal = prefix.replace("%", "%%") if args else prefix
        get_logger().log(level, f"{literal}{msg}", *args, stacklevel=3)


def rank_zero_print(*args: object, **kwargs: Any) -> None:
    """`print`, on rank 0 only.

    >>> rank_zero_print("loss", 0.25, sep=": ")
    loss: 0.25
    """
    if dist.is_main_process():
        print(*args, **kwargs)


def color(text: object, color: str, *, stream: TextIO | None = None) -> str:
    """`text` in a colour: a name such as `"cyan"`, `"#ff8800"`, or a style such as `"bold red"`.

    The text stays plain if `NO_COLOR` is set, or if `stream` (stdout unless given) is no terminal.

    >>> color("done", "cyan")
    'done'
    """
    from rich.errors import StyleSyntaxError
    from rich.style import Style

    try:
        style = Style.parse(str(color))
    except StyleSyntaxError:
        raise ValueError(
            f"{color!r} is not a colour. Use a name such as 'cyan' or 'bright_red', '#ff8800', "
            "'rgb(255,136,0)' or a style such as 'bold red'."
        ) from None
    if os.environ.get("NO_COLOR") or not (stream or sys.stdout).isatty():
        return str(text)
    return style.render(str(text))
