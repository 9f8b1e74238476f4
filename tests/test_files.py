"""The one way in which files are written, and the names that they and C symbols take."""

import os
import re
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import contents
from napc.names import c_name, name_from_stem
from napc_runtime import ArgumentError
from napc_runtime.files import check_replaceable, is_sealed, replacing, sealed, write_file, write_files


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else():
    write_file(Path("new/a"), b"old")
    with pytest.raises(KeyboardInterrupt), replacing(Path("new/a")) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(".") == {"new/a": b"old"}


def test_files_that_belong_together_are_all_written_or_none(monkeypatch):
    write_files({Path("a"): b"1", Path("b"): b"2"})
    room = [1]

    def fill_the_disk(descriptor):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(ArgumentError, match=r"^cannot write b: No space left on device$"):
        write_files({Path("a"): b"3", Path("b"): b"4"})
    assert contents(".") == {"a": b"1", "b": b"2"}


def test_a_link_stays_a_link_and_a_private_file_private():
    Path("file").touch(0o600)
    Path("link").symlink_to("file")
    write_file(Path("link"), b"new")
    assert Path("link").is_symlink() and Path("file").read_bytes() == b"new"
    assert stat.S_IMODE(Path("file").stat().st_mode) == 0o600


@pytest.mark.parametrize(("make", "kind"), [(os.mkfifo, "a pipe"), (os.mkdir, "a folder")])
def test_a_special_file_is_never_replaced(make, kind):
    make("special")
    with pytest.raises(ArgumentError, match=f"cannot write special: it is {kind}"):
        check_replaceable(Path("special"), overwrite=True)
    with pytest.raises(ArgumentError, match=f"cannot write special: it is {kind}"):
        write_file(Path("special"), b"")
    assert not Path("special").is_file()


def test_what_a_command_may_replace():
    def is_own(path):
        return path.read_text("ascii") == "napc"

    for name, content in {"empty": b"", "own": b"napc", "other": b"mine", "odd": b"\xff", "kept": b"napc"}.items():
        Path(name).write_bytes(content)
    Path("kept").chmod(0o444)
    for name in ("absent", "empty", "own"):
        check_replaceable(Path(name), is_own)
    foreign = "is not a file that napc wrote, or has been edited"
    for name, cause in {
        "other": foreign,
        "new/../other": foreign,
        "odd": foreign,
        "kept": "is write-protected",
    }.items():
        with pytest.raises(ArgumentError, match=f"{name} {cause}; pass --overwrite"):
            check_replaceable(Path(name), is_own)
        check_replaceable(Path(name), is_own, overwrite=True)
    with pytest.raises(ArgumentError, match="own exists; pass --overwrite"):
        check_replaceable(Path("own"))


def test_a_seal_survives_other_line_ends_but_no_edit_or_new_name():
    content = sealed("a", "# Written by napc.\nx: é\n", "by napc.")
    for name, found, fits in (
        ("a", content, True),
        ("a", content.replace(b"\n", b"\r\n"), True),
        ("a", content + b"\xff", False),
        ("b", content, False),
    ):
        Path(name).write_bytes(found)
        assert is_sealed(Path(name), "by napc.") == fits


def test_ordinary_names_stay():
    assert [name_from_stem(stem) for stem in ("my-net v1.2", "цифры", "3x3")] == ["my-net v1.2", "цифры", "3x3"]
    assert c_name("my_net2") == "my_net2" and re.fullmatch(r"my_net_\w{8}", c_name("my-net"))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.sets(st.text("a_-.%2E*/\\\n\x1bяю\udcff", min_size=1, max_size=3), max_size=30))
def test_different_stems_give_different_and_harmless_names(stems):
    names = {name_from_stem(stem) for stem in stems}
    symbols = {c_name(name) for name in names}
    assert len(symbols) == len(stems)
    assert all(name.isprintable() and not re.search(r"^\.|[*/\\]", name) for name in names)
    assert all(re.fullmatch(r"\w+", symbol, re.ASCII) for symbol in symbols)
