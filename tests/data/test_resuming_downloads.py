"""Downloads from a server on loopback that cuts its connections."""

import itertools
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedminimax import InputError
from fedminimax.data.sources import download as downloading
from fedminimax.utils import meter

CONTENT = np.random.default_rng(0).bytes(10_000)
FILE, PARTIAL = Path("data/file"), Path("data/file.fedminimax.partial")


@pytest.fixture
def server(monkeypatch):
    """Each answer is cut after the next of `cuts` bytes. `starts` lists where each request asked to start."""
    plan = SimpleNamespace(cuts=[], starts=[], knows_ranges=True, content=CONTENT)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            plan.starts.append(int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-")))
            start = plan.starts[-1] * plan.knows_ranges
            rest = plan.content[start:]
            self.send_response(416 if not rest else 206 if start else 200)
            self.send_header("Content-Length", len(rest))
            self.end_headers()
            self.wfile.write(rest[: plan.cuts.pop(0)] if plan.cuts else rest)

        def log_request(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("FEDMINIMAX_MIRROR", f"http://127.0.0.1:{listening.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloading, "PAUSES", (0, 0), raising=False)
        yield plan
        listening.shutdown()


def download():
    downloading.download("", {"file": lambda path: path.read_bytes() == CONTENT}, FILE.parent, "it is needed")
    assert FILE.read_bytes() == CONTENT
    assert not PARTIAL.exists()


def test_a_download_goes_on_from_every_cut(server):
    server.cuts = [1000, 0, 2000, 0, 3000]
    download()
    assert server.starts == [0, 1000, 1000, 3000, 3000, 6000]


def test_what_came_is_kept_for_the_next_launch(server):
    server.cuts = [4000, 0, 0]
    with pytest.raises(InputError, match=r"closed at 4\.0 kB of 10\.0 kB.* go on from the 4\.0 kB that came"):
        download()
    assert not FILE.exists()
    download()
    assert server.starts == [0, 4000, 4000, 4000]


def test_a_server_without_ranges_sends_it_all_again_but_not_for_ever(server):
    server.knows_ranges, server.cuts = False, [4000] * 3
    with pytest.raises(InputError, match="the connection closed"):
        download()
    download()


@pytest.mark.parametrize(
    ("left", "starts"),
    [(CONTENT, [10_000]), (bytes(500), [500, 0]), (CONTENT * 2, [20_000, 0])],
    ids=["whole", "damaged", "too long"],
)
def test_what_an_earlier_launch_left_is_verified(left, starts, server):
    PARTIAL.parent.mkdir()
    PARTIAL.write_bytes(left)
    download()
    assert server.starts == starts


def test_another_file_than_the_published_one_is_not_kept(server):
    server.content = CONTENT[::-1]
    with pytest.raises(InputError, match="published checksum"):
        download()
    assert not list(FILE.parent.glob("file*"))


def test_a_users_file_of_that_name_is_not_replaced(server):
    FILE.parent.mkdir()
    FILE.write_text("mine")
    with pytest.raises(InputError, match="file is not the published file"):
        download()
    assert FILE.read_text() == "mine"


def test_a_download_that_the_disk_cannot_hold_is_refused(server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9000))
    with pytest.raises(InputError, match=r"needs 10\.0 kB in data, whose disk has 9\.0 kB free"):
        download()


def test_a_log_gets_a_line_a_minute_and_none_for_short_work(server, monkeypatch, capsys):
    download()
    assert not capsys.readouterr().err
    FILE.unlink()
    monkeypatch.setattr(downloading, "BLOCK_BYTES", 100)
    monkeypatch.setattr(meter, "monotonic", itertools.count().__next__)  # A block takes a second.
    download()
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[:3] for line in lines] == [["Downloading", "file:", share] for share in ("10%", "70%")]
