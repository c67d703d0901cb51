import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fedminimax import Config
from fedminimax.cli import main
from fedminimax.data.sources.mnist import FILES
from fedminimax.training.build import read_data
from tests.support import needs_fashion

pytestmark = needs_fashion
RAW = Path("data/FashionMNIST/raw")


@pytest.fixture
def requests(monkeypatch):
    """Serves ./mirror on loopback, and lists what was asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    shutil.copytree("/usr/share/datasets/fashion-mnist", "mirror")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="mirror")) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("FEDMINIMAX_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def test_readers_that_start_together_download_each_file_once(requests):
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(read_data, [Config(dataset="fashion-mnist", data_dir="data")] * 4))
    assert [len(dataset.test) for dataset in datasets] == [10_000] * 4
    assert requests == [f"/{name}.gz" for name in FILES]


def test_a_damaged_download_is_not_kept_and_the_next_one_carries_on(requests, capsys):
    last = Path("mirror", f"{FILES[-1]}.gz")
    whole = last.read_bytes()
    last.write_bytes(whole[:-100])
    assert main(["download", "fashion-mnist"]) == 2
    assert "published checksum" in capsys.readouterr().err
    assert {path.name for path in RAW.glob("t*")} == {f"{name}.gz" for name in FILES[:-1]}

    last.write_bytes(whole)
    assert main(["download", "fashion-mnist"]) == 0
    assert "60,000 training and 10,000 test rows" in capsys.readouterr().out
    assert len(requests) == 5


def test_a_failed_download_says_which_files_to_put_where(capsys):
    assert main(["download", "fashion-mnist"]) == 2
    message = capsys.readouterr().err
    assert all(f"{name}.gz" in message for name in FILES)
    assert str(RAW.absolute()) in message
