"""The manifest of what a command has written in a folder."""

import os
import shutil
from pathlib import Path

import pytest

from fedminimax import InputError
from fedminimax.utils import manifest
from fedminimax.utils.manifest import Entry, Kind, Manifest

FILE = Path("out/.fedminimax-report")


def fresh(migration=None):
    return Manifest(Path("out"), "report", migration)


def test_an_output_is_replaced_until_someone_edits_it():
    for content in (b"first", b"second"):
        fresh().write("table.tex", content)
    shutil.copytree("out", "copy")
    assert Manifest(Path("copy"), "report").owns("table.tex")
    assert not Manifest(Path("copy"), "evaluate").owns("table.tex")
    Path("out/table.tex").write_bytes(b"secund")
    with pytest.raises(InputError, match=r"table\.tex would be replaced"):
        fresh().write("table.tex", b"third")
    fresh().remove(["table.tex"])
    assert Path("out/table.tex").read_bytes() == b"secund"


def test_a_kill_at_any_byte_of_the_manifest_or_before_the_file_locks_nobody_out(monkeypatch):
    fresh().write("a", b"old")
    before = FILE.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(manifest, "write_atomically", lambda *_, **__: 1 / 0)
        fresh().write("a", b"new")
    whole = FILE.read_bytes()
    for size in range(len(whole) + 1):
        FILE.write_bytes(whole[:size])
        Path("out/a").write_bytes(b"old") if size >= len(before) else Path("out/a").unlink()
        fresh().write("a", b"newer")
        assert fresh().owns("a")


def test_two_writers_that_begin_at_once_keep_each_others_lines():
    one, other = fresh(), fresh()
    one.write("a", b"one")
    other.write("b", b"other")
    one.remove(["a"])
    assert fresh().files() == ["b"]


def test_a_manifest_that_is_removed_meanwhile_is_written_again():
    held = fresh()
    held.write("a", b"first")
    FILE.unlink()
    held.write("b", b"second")
    assert fresh().files() == ["a", "b"]


def test_a_growing_file_is_known_by_how_it_begins():
    fresh().add(Entry("log.csv", Kind.CHANGING, "round,"))
    for content, is_own in ((b"rou", True), (b"round,loss\n1,0.5\n", True), (bytes(9), True), (b"name,age", False)):
        Path("out/log.csv").write_bytes(content)
        assert fresh().owns("log.csv") == is_own


def test_a_pattern_takes_only_files_that_come_after_it():
    pattern = Entry(r"shards/\d+\.bin", Kind.PATTERN)
    Path("out/shards").mkdir(parents=True)
    Path("out/shards/1.bin").write_text("mine")
    with pytest.raises(InputError, match=r"1\.bin would be replaced"):
        fresh().add(pattern)
    Path("out/shards/1.bin").rename("out/shards/1.bin.mine")
    fresh().add(pattern)
    Path("out/shards/2.bin").write_text("a rank's")
    fresh().remove(fresh().files())
    assert [path.name for path in Path("out/shards").iterdir()] == ["1.bin.mine"]


def test_a_migration_is_stored_with_the_first_write_and_never_runs_again():
    def take_all(folder, listed):
        return map(Entry.of_file, folder.glob("*.csv"))

    Path("out").mkdir()
    Path("out/old.csv").write_text("old")
    assert fresh(take_all).owns("old.csv")
    assert not FILE.exists()
    fresh(take_all).write("new.csv", b"new")
    Path("out/mine.csv").write_text("mine")
    assert fresh(take_all).files() == ["new.csv", "old.csv"]


def test_a_link_a_folder_and_a_pipe_are_never_replaced():
    Path("out/folder").mkdir(parents=True)
    Path("out/link").symlink_to("nowhere")
    os.mkfifo("out/pipe")
    for name in ("folder", "link", "pipe"):
        with pytest.raises(InputError, match=name):
            fresh().write(name, b"ours")


@pytest.mark.parametrize("name", ["../mine", "/mine", "..", "."])
def test_a_manifest_names_nothing_outside_its_folder(name):
    Path("out").mkdir()
    FILE.write_text("".join(f'\n["{name}", "{kind}:"]' for kind in Kind))
    assert fresh().names(*Kind) == []


def test_a_later_releases_manifest_is_refused():
    Path("out").mkdir()
    FILE.write_text('\n{"format": 3}')
    with pytest.raises(InputError, match=r"has format 3.*Upgrade"):
        fresh()
