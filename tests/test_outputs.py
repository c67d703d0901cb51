"""The record of what a command has written in a folder."""

import os
import shutil
from pathlib import Path

import pytest

from fedminimax import InputError
from fedminimax.utils import outputs
from fedminimax.utils.outputs import Outputs


def fresh(**options):
    return Outputs(Path("out"), "report", **options)


def test_an_output_is_replaced_until_someone_edits_it():
    for content in (b"first", b"second"):
        fresh().write("table.tex", content)
    shutil.copytree("out", "copy")
    assert Outputs(Path("copy"), "report").owns("table.tex")
    assert not Outputs(Path("copy"), "evaluate").owns("table.tex")
    Path("out/table.tex").write_bytes(b"secund")
    with pytest.raises(InputError, match=r"table\.tex would be replaced"):
        fresh().write("table.tex", b"third")
    fresh().remove(["table.tex"])
    assert Path("out/table.tex").read_bytes() == b"secund"


def test_a_kill_at_any_byte_of_the_record_or_before_the_file_locks_nobody_out(monkeypatch):
    fresh().write("a", b"old")
    record = Path("out/.fedminimax-report")
    before = record.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(outputs, "write_atomically", lambda *_, **__: 1 / 0)
        fresh().write("a", b"new")
    whole = record.read_bytes()
    for size in range(len(whole) + 1):
        record.write_bytes(whole[:size])
        Path("out/a").write_bytes(b"old") if size >= len(before) else Path("out/a").unlink()
        fresh().write("a", b"newer")
        assert fresh().owns("a")


def test_a_sub_folder_keeps_its_own_record():
    fresh().write("inner/deeper/rows.csv", b"a secret")
    Path("out/inner/mine.csv").write_text("mine")
    assert b"rows" not in Path("out/.fedminimax-report").read_bytes()
    assert fresh().names() == ["inner/deeper/rows.csv"]
    with pytest.raises(InputError, match=r"mine\.csv"):
        fresh().write("inner/mine.csv", b"ours")
    fresh().remove(["inner/deeper/rows.csv", "inner/mine.csv"])
    assert [path.name for path in Path("out").rglob("*.csv")] == ["mine.csv"]


def test_a_growing_file_is_known_by_how_it_begins():
    log = fresh(openings={"log.csv": "round,"})
    log.claim("log.csv")
    for content, is_own in ((b"rou", True), (b"round,loss\n1,0.5\n", True), (bytes(9), True), (b"name,age", False)):
        Path("out/log.csv").write_bytes(content)
        assert fresh().owns("log.csv") == is_own


def test_a_link_a_folder_and_a_pipe_are_never_replaced():
    Path("out/folder").mkdir(parents=True)
    Path("out/link").symlink_to("nowhere")
    os.mkfifo("out/pipe")
    for name in ("folder", "link", "pipe"):
        with pytest.raises(InputError, match=name):
            fresh().write(name, b"ours")


def test_a_record_names_nothing_outside_its_folder():
    Path("out").mkdir()
    Path("mine").write_text("mine")
    Path("out/.fedminimax-report").write_text('\n["../mine", "opening:"]')
    assert fresh().names() == []
