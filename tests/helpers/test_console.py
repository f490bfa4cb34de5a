import io
import logging
import sys

import pytest

from steadyrun import console


@pytest.fixture
def name(request):
    """A logger's name that no other test uses."""
    yield (name := request.node.name)
    for logger in (logging.getLogger(name), logging.getLogger(f"{name}.child")):
        for handler in logger.handlers[:]:
            logger.removeHandler(handler)
            handler.close()
    console.set_level("info")


@pytest.fixture
def rank_one(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_asking_three_times_writes_each_line_once(name, tmp_path, capsys):
    file = tmp_path / "logs" / "a.log"
    console.get_logger(name, file, format="%(asctime)s|%(message)s", datefmt="now")
    console.get_logger(name, tmp_path / "logs" / ".." / "logs" / "a.log")
    console.get_logger(name).info("é [red]")
    assert capsys.readouterr().err == file.read_text("utf-8") == "now|é [red]\n"


def test_a_child_writes_once_to_the_terminal_and_to_its_parents_file(name, tmp_path, capsys):
    console.get_logger(name, file := tmp_path / "a.log", format="%(message)s")
    console.get_logger(f"{name}.child", format="%(message)s").info("own")
    logging.getLogger(f"{name}.plain").info("plain")
    assert capsys.readouterr().err == file.read_text() == "own\nplain\n"


def test_a_file_alone(name, tmp_path, capsys):
    console.get_logger(name, file := tmp_path / "a.log", terminal=False).warning("quiet")
    assert file.read_text().endswith(" WARNING quiet\n")
    assert capsys.readouterr().err == ""


def test_stderr_is_looked_up_for_each_line(name, monkeypatch):
    logger = console.get_logger(name, format="%(message)s")
    monkeypatch.setattr(sys, "stderr", swapped := io.StringIO())
    logger.info("a")
    assert swapped.getvalue() == "a\n"


def test_other_ranks_show_only_errors_unless_asked(name, tmp_path, capsys, rank_one):
    logger = console.get_logger(name, file := tmp_path / "a.log", format="%(message)s")
    logger.warning("dropped")
    logging.getLogger(f"{name}.plain").warning("dropped")
    logger.error("lost %d", 3)
    console.get_logger(name, all_ranks=True).info("asked")
    console.warn("dropped")
    console.rank_zero_print("dropped")
    assert file.read_text() == "[rank 1] lost 3\n[rank 1] asked\n"
    assert capsys.readouterr() == ("", file.read_text())


def test_levels_and_prefixes(name, capsys):
    console.debug("dropped")
    console.set_level("DEBUG")
    assert console.get_logger(name).level == logging.DEBUG
    console.debug("%d of 100%%", 5, prefix="50% ")
    console.info("100%", prefix="%s ")
    console.set_level("Warn")
    console.info("dropped")
    console.warn("careful")
    console.set_level("silent")
    console.get_logger(name).critical("dropped")
    lines = [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["DEBUG 50% 5 of 100%", "INFO %s 100%", "WARNING careful"]


@pytest.mark.parametrize("level", ["loud", 10, None])
def test_an_unknown_level(level):
    with pytest.raises(ValueError, match="debug, info, warn, warning, error, silent"):
        console.set_level(level)


def test_color_needs_a_terminal_and_heeds_no_color(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.delenv("NO_COLOR", raising=False)
    assert console.color("[b]", "cyan", stream=io.StringIO()) == "[b]"
    assert console.color("[b]", "cyan", stream=Terminal()) == "\x1b[36m[b]\x1b[0m"
    monkeypatch.setenv("NO_COLOR", "1")
    assert console.color("[b]", "cyan", stream=Terminal()) == "[b]"
    with pytest.raises(ValueError, match="'cyna' is not a colour"):
        console.color("a", "cyna")


@pytest.mark.parametrize("log", [console.debug, console.info, console.warn])
def test_a_prefix_that_is_not_text_is_refused(log):
    with pytest.raises(TypeError, match=r"prefix must be text.*None"):
        log("hello", prefix=None)
