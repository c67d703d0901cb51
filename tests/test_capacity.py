"""Work that cannot fit is refused with its size. The limits are those of a made-up job, so nothing large is made."""

import gzip
import io
import lzma
import shutil
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import xlsxwriter
from PIL import Image

from fedminimax import Config, InputError
from fedminimax.cli import main
from fedminimax.data.images import cache
from fedminimax.data.sources import unpacking
from fedminimax.data.sources.mnist import FILES
from fedminimax.inference.samples import write_samples
from fedminimax.models.sampler import Sampler
from fedminimax.training.build import read_data
from fedminimax.training.trainer import Trainer
from fedminimax.utils import capacity
from tests.support import build, execute

MB = 10**6
V2 = "1 0 0:1 {root} {mount} rw - cgroup2 cgroup2 rw"
V1 = "1 0 0:1 {root} {mount} rw shared:9 - cgroup cgroup rw,memory"


@pytest.fixture
def cgroup(monkeypatch):
    def join(membership, mount_line, files, root="/"):
        for name, content in {"self/cgroup": membership, **{f"fs/{name}": files[name] for name in files}}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n")
        Path("self/mountinfo").write_text(mount_line.format(root=root, mount=Path("fs").absolute()))
        monkeypatch.setattr(capacity, "PROCESS", Path("self").absolute())

    return join


@pytest.fixture
def memory(cgroup):
    return lambda size: cgroup("0::/job", V2, {"job/memory.max": size})


@pytest.fixture
def disk(monkeypatch):
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))


@pytest.mark.parametrize(
    ("membership", "mount", "root", "files"),
    [
        ("0::/slurm/job/step/task", V2, "/", {"slurm/job/memory.max": MB, "slurm/job/step/task/memory.max": "max"}),
        ("0::/job/step", V2, "/", {"job/memory.max": 2 * MB, "job/step/memory.max": MB, "other/memory.max": 1}),
        ("0::/", V2, "/", {"memory.max": MB}),
        ("5:cpu:/\n4:memory:/slurm/job/task\n0::/", V1, "/", {"slurm/job/memory.limit_in_bytes": MB}),
        ("4:memory:/docker/a", V1, "/docker/a", {"memory.limit_in_bytes": MB}),
    ],
    ids=["v2 job", "v2 step", "v2 container", "v1 job", "v1 container"],
)
def test_the_tightest_of_the_cgroup_and_its_ancestors_decides_what_is_streamed(membership, mount, root, files, cgroup):
    cgroup(membership, mount, files, root)
    assert capacity.memory_of() == MB
    assert [cache.fits(size, torch.device("cpu")) for size in (MB // 4, MB // 4 + 1)] == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("option", ["-v", "-d"])
def test_ulimit_counts_and_so_does_what_is_in_use(option):
    code = "from fedminimax.utils.capacity import *; print(memory_of(), free_memory()); check_mapping('it', 10**9, '')"
    done = execute("bash", "-c", f'ulimit {option} 500000; exec "$0" -c "$1"', sys.executable, code)
    total, free = map(int, done.stdout.split())
    assert total == 512_000_000 > free
    assert f"it needs at least 1.0 GB of memory, and `ulimit {option}` has" in done.stderr


def test_a_model_is_refused_with_its_whole_size_before_any_layer_is_filled(memory, monkeypatch):
    memory(5000 * MB)
    filled = []
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda layer: filled.append(layer.weight.device.type))
    # 64 inputs and two outputs: 67 parameters for each hidden unit, and two more.
    with pytest.raises(InputError, match=r"with 670,000,002 parameters, needs at least 26\.8 GB .* of 5\.0 GB"):
        build(model_args="hidden=10000000")
    assert set(filled) == {"meta"}


def test_a_model_that_no_allocator_would_grant_is_refused_alike():
    with pytest.raises(InputError, match=r"with 67,000,000,000,002 parameters, needs at least 2,680\.0 TB"):
        build(model_args="hidden=1000000000000")


def test_only_the_trained_part_of_a_users_model_counts_many_times(memory):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def net(shape, outputs, trained):\n"
        "    body = nn.Linear(64, 10_000).requires_grad_(bool(trained))\n"
        "    return nn.Sequential(nn.Flatten(), body, nn.Linear(10_000, outputs))\n"
    )
    memory(10 * MB)
    assert build(model="net.py:net", model_args="trained=0").engine.game.size < 30_000
    with pytest.raises(InputError, match=r"training 670,\d{3} parameters needs at least 24\.1 MB"):
        build(model="net.py:net", model_args="trained=1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 1, "batch_size": 10**6, "model_args": "hidden=3000"}, r"a batch of 1,\d+ .* Lower --batch-size"),
        ({"local_steps": 10**5, "batch_size": 20}, r"100,000 batches needs at least 16\.0 MB.* Lower --local-steps"),
        ({"clients": 1000, "clients_per_round": 1000, "study": True}, "gathering 1,000 replies .* --clients-per-round"),
        ({"clients": 1000, "clients_per_round": 1000, "algorithm": "CODASCA"}, "the state of 1,000 clients a round"),
        ({"algorithm": "Local_SGDA", "max_delay": 1000, "rounds": 5000}, "keeping 1,000 versions .* Lower --max-delay"),
    ],
)
def test_a_round_that_cannot_fit_names_its_setting(settings, message, memory):
    memory(10 * MB)
    with pytest.raises(InputError, match=message):
        build(**settings)


def test_the_ranks_of_a_node_share_its_memory(memory):
    memory(10 * MB)
    capacity.check_memory("it", 3 * MB, "", ranks=3)
    with pytest.raises(InputError, match=r"2\.5 MB left for each of 4 ranks"):
        capacity.check_memory("it", 3 * MB, "", ranks=4)


def packed(name, content, pack=gzip.compress):
    Path(name).write_bytes(pack(content))
    return {"dataset": name}


def idx_files():
    for name in FILES:
        packed(f"{name}.gz", bytes(8 * MB))
    return {"dataset": "mnist", "data_dir": "."}


def tar_archive():
    member = tarfile.TarInfo("data_batch_1")
    member.size = 8 * MB
    with tarfile.open("cifar-10-python.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    return {"dataset": "cifar10", "data_dir": "."}


def npz_archive(shape, dtype, **settings):
    np.savez_compressed("data.npz", x=np.zeros(shape, dtype), y=np.arange(shape[0]) % 2)
    return {"dataset": "data.npz", **settings}


def parquet_file():
    pl.DataFrame({"x": np.zeros(MB), "y": np.zeros(MB)}).write_parquet("table.parquet")
    return {"dataset": "table.parquet"}


def workbook(corner):
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["x", *(row % 7 for row in range(40))])
        sheet.write_column("B1", ["y", *(row % 2 for row in range(40))])
        sheet.write("XFD1000", corner, book.add_format({"bold": True}))
    return {"dataset": "book.xlsx"}


BOMBS = {
    "csv": (lambda: packed("t.csv.gz", b"1,0\n" * 2 * MB), r"t\.csv\.gz, which holds 8\.0 MB"),
    "xz": (lambda: packed("t.csv.xz", b"1,0\n" * 2 * MB, lambda text: lzma.compress(text, preset=0)), r"8\.0 MB"),
    "cells": (lambda: packed("t.csv.gz", b"1,0\n" * 200_000), "200,000 rows of 2 values"),
    "libsvm": (lambda: packed("t.svm.gz", b"1 1:0.5\n" * MB), r"holds 8\.0 MB"),
    "idx": (idx_files, r"ubyte\.gz, which holds 8\.0 MB"),
    "tar": (tar_archive, "reading data_batch_1"),
    "npz": (lambda: npz_archive((1000, 2000), np.float32), r"unpacking x needs at least 8\.0 MB"),
    "npz of bits": (lambda: npz_archive((1000, 2000), bool), r"into floats needs at least 8\.0 MB"),
    "scaled floats": (lambda: npz_archive((10, 1, 4, 4), np.float32, image_size=1000), "scaling 8 images"),
    "parquet": (parquet_file, "1,000,000 rows of 2 values"),
    "xlsx": (lambda: workbook("stray"), "reach row 1,000 and column 16,384"),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_small_file_that_unpacks_to_too_much_is_refused(kind, memory):
    write, message = BOMBS[kind]
    config = Config(**write())
    memory(5 * MB)
    with pytest.raises(InputError, match=message) as refusal:
        read_data(config)
    assert "of 5.0 MB" in str(refusal.value)


def test_formatting_in_a_far_corner_of_a_sheet_costs_nothing(memory):
    memory(5 * MB)
    assert len(read_data(Config(**workbook(None))).test) == 8


@pytest.mark.parametrize("line", [b"1.25,7,0\n", b"1.5,0a,1,ff,R\n"], ids=["table", "CAN log"])
def test_a_gzip_of_5_gb_is_refused_from_its_start(line, memory, monkeypatch):
    monkeypatch.setattr(unpacking, "SAMPLE_BYTES", MB)
    monkeypatch.setattr(unpacking, "BLOCK_BYTES", MB)
    Path("big.csv.gz").write_bytes(gzip.compress(line * (5 * MB // len(line))) * 1000)
    memory(100 * MB)
    with pytest.raises(InputError, match=r"big\.csv\.gz, which holds [\d.]+ [MG]B or more, needs at least"):
        read_data(Config(dataset="big.csv.gz"))


def test_images_that_the_disk_cannot_hold_are_refused_before_any_is_written(disk, memory):
    Path("images").mkdir()
    for number in range(10):
        Image.new("L", (4, 4)).save(f"images/{number}.png")
    arrays = npz_archive((10, 4, 4), np.uint8)
    disk(9 * MB)
    for settings in ({"dataset": "images"}, arrays):
        with pytest.raises(InputError, match=r"needs 10\.0 MB in .*cache, whose disk has 9\.0 MB free. Lower --image-"):
            read_data(Config(**settings, image_size=1000, validation_share=0, cache_dir="cache"))
    memory(MB)  # Now the split is another copy on the disk.
    with pytest.raises(InputError, match=r"needs 18\.0 MB"):
        read_data(Config(**arrays, image_size=1000, validation_share=0.2, cache_dir="cache"))
    assert not list(Path("cache").glob("*.images*"))


def test_images_in_the_cache_need_no_more_room(disk):
    config = Config(**npz_archive((10, 4, 4), np.uint8), image_size=8)
    first = read_data(config)
    disk(0)
    assert read_data(config).digest() == first.digest()


@pytest.mark.parametrize(("out", "message"), [("all.npz", r"at least 2\.0 GB of memory"), ("all", "whose disk has")])
def test_too_many_samples_are_refused(out, message, memory, disk):
    generator = torch.nn.Sequential(torch.nn.Linear(1, 1000), torch.nn.Unflatten(1, (1, 25, 40)))
    memory(100 * MB)
    disk(100 * MB)
    with pytest.raises(InputError, match=message):
        write_samples(Sampler(generator, 1, ()), 10**6, 0, Path(out))
    assert not Path(out).exists()


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of …")


@pytest.mark.parametrize(
    ("allocate", "message"),
    [
        (lambda: bytearray(10**18), "memory ran out, and"),
        (lambda: np.empty(2**60, np.uint8), "memory ran out on asking for 1,152,921.5 TB more"),
        (lambda: torch.empty(10**18, dtype=torch.uint8), "memory ran out on asking for 1,000,000.0 TB more"),
        (out_of_gpu_memory, "the GPU ran out of memory on asking for 2.1 GB more"),
    ],
    ids=["Python", "NumPy", "PyTorch", "CUDA"],
)
def test_running_out_of_memory_unforeseen_ends_in_one_line(allocate, message, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "play_round", lambda trainer: allocate())
    assert main(["--task", "saddle"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {message}")


def test_a_users_code_is_not_blamed_for_the_lack_of_memory(capsys):
    Path("rows.py").write_text("import torch\nrows = lambda: torch.empty(10**18, dtype=torch.uint8)")
    assert main(["--dataset", "rows.py:rows"]) == 2
    assert capsys.readouterr().err.startswith("error: memory ran out")
