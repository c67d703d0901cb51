import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.can_traffic import traffic, write_log
from fedminimax import Config, InputError
from fedminimax.data.sources import can
from fedminimax.data.sources.can import read_frames
from fedminimax.training.build import read_data
from tests.support import SHARED, build, needs_shared

LOG = "1.25,0316,8,05,21,68,09,21,21,00,6f,R\n1.5,05f0,2,01,ff,T\n1.75,18fef100,0,R\n"
FRAMES = [
    (1.25, 0x316, 8, 5, 0x21, 0x68, 9, 0x21, 0x21, 0, 0x6F, False),
    (1.5, 0x5F0, 2, 1, 255, 0, 0, 0, 0, 0, 0, True),
    (1.75, 0x18FEF100, 0, 0, 0, 0, 0, 0, 0, 0, 0, False),
]
FORMS = {
    "plain": LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "bom and crlf": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "blank lines": ("\n" + LOG.replace("\n", "\n \n,,\n")).encode(),
    "upper case": LOG.upper().encode(),
    "no last newline": LOG.strip().encode(),
    "header": ("Timestamp,CAN ID,DLC,DATA,Flag\n" + LOG).encode(),
    "spaces": LOG.replace(",", " , ").encode(),
    "spreadsheet": LOG.replace(",0", ";").replace(";,", ";0;").replace(",", ";").replace(".", ",").encode(),
    "padded": LOG.replace("ff,T", "ff,,,,,,,T").replace(",0,R", ",0,R,,,,,,,,").encode(),
}


def numbered_log(path="log.csv", count=8000, first=0):
    """Each frame's identifier is its number. Two bursts of attacks lie in the first half."""
    attacked = (range(count // 10, count // 5), range(count // 3, count // 2))
    flags = ("T" if number % 4 == 1 and any(number in burst for burst in attacked) else "R" for number in range(count))
    Path(path).write_text("".join(f"{n}.0,{first + n:04x},1,00,{flag}\n" for n, flag in enumerate(flags)))
    return path


def identifiers(samples):
    return ((samples.values[:, :29, 0] > 0) * 2 ** torch.arange(29)[:, None]).sum(1)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_frames(form):
    Path("log").write_bytes(FORMS[form])
    assert read_frames(Path("log")).rows() == FRAMES


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("x,0316,1,05,R", "time in seconds"),
        ("2.0,03g6,1,05,R", "identifier"),
        ("2.0,ffffffff,1,05,R", "identifier"),
        ("2.0,0316,9,05,R", "length from 0 to 8"),
        ("2.0,0316,2,05,R", "as many bytes"),
        ("2.0,0316,1,05,06,R", "as many bytes"),
        ("2.0,0316,1,105,R", "00 to ff"),
        ("2.0,0316,8,05,2", "R or T"),
        ("Timestamp,ID", "time in seconds"),
    ],
)
def test_a_bad_line_is_named_wherever_a_block_ends(line, fault, monkeypatch):
    monkeypatch.setattr(can, "CHARACTERS_PER_BLOCK", 45)
    Path("log.csv").write_text(f"{LOG}\n{line}\n{LOG}")
    with pytest.raises(InputError, match=f"line 5: '{line}' .*{fault}"):
        read_frames(Path("log.csv"))


def test_a_cut_archive_is_refused():
    Path("log.csv.gz").write_bytes(FORMS["gzip"][:-9])
    with pytest.raises(InputError, match="copy the file again"):
        read_frames(Path("log.csv.gz"))


@needs_shared
def test_the_real_excerpt_parses_and_is_too_short_to_train_on():
    path = SHARED / "tables/can-dos-excerpt.csv"
    expected = []
    for time, identifier, length, *data, flag in (line.split(",") for line in path.read_text().split()):
        padded = bytes.fromhex("".join(data)).ljust(8, b"\0")
        expected.append((float(time), int(identifier, 16), int(length), *padded, flag == "T"))
    assert read_frames(path).rows() == expected
    assert sorted(row[2] for row in expected) == [2] + [8] * 23
    with pytest.raises(InputError, match=r"only 24 .*--window"):
        read_data(Config(dataset=path))


def test_a_window_holds_its_frames_and_is_an_attack_if_any_is():
    frames = traffic(2003)
    write_log(frames, "log.csv")
    expected = []
    for start in range(0, 2000, 5):
        rows = frames[start : start + 5].rows()
        columns = [[255 * (row[1] >> bit & 1) for bit in range(29)] + [31 * row[2], *row[3:11]] for row in rows]
        expected.append((np.array(columns).T.ravel().tolist(), any(row[-1] == "T" for row in rows)))
    data = read_data(Config(dataset="log.csv", window=5))
    parts = (data.train, data.validation, data.test)
    found = [pair for part in parts for pair in zip(part.values.flatten(1).tolist(), part.labels.tolist(), strict=True)]
    assert sorted(found) == sorted(expected)
    assert data.classes == ("normal", "attack")


def test_folds_share_no_frame_keep_blocks_of_time_whole_and_all_have_attacks():
    tested = []
    for fold in range(1, 6):
        data = read_data(Config(dataset=numbered_log(), window=4, folds=5, fold=fold))
        parts = (data.train, data.validation, data.test)
        assert sorted(torch.cat([identifiers(part).flatten() for part in parts]).tolist()) == list(range(8000))
        for part in parts:
            assert 0.2 < part.labels.float().mean() < 0.35
            assert set((identifiers(part) // 40).unique(return_counts=True)[1].tolist()) == {40}
        tested += identifiers(data.test).flatten().tolist()
    assert sorted(tested) == list(range(8000))


def test_no_window_spans_two_logs_of_a_folder():
    Path("logs").mkdir()
    for index, name in enumerate(("a.csv", "b.csv")):
        numbered_log(f"logs/{name}", count=403, first=1000 * index)
    Path("logs/notes.txt").write_text("recorded in the rain")
    data = read_data(Config(dataset="logs", window=4, validation_share=0))
    windows = torch.cat([identifiers(data.train), identifiers(data.test)])
    assert len(windows) == 200
    assert (windows.diff() == 1).all()
    assert "notes.txt" in data.warnings[0]


def test_a_log_without_attacks_is_refused():
    Path("log.csv").write_text(LOG.replace("T", "R") * 50)
    with pytest.raises(InputError, match="is normal"):
        read_data(Config(dataset="log.csv"))


def test_fedavg_on_a_log_is_the_published_experiment():
    config = Config(dataset=numbered_log(), algorithm="FedAvg", quantize="int8", folds=5, recipe="published")
    federation = (config.task, config.clients, config.clients_per_round, config.partition, config.weighting)
    assert federation == ("classify", 100, 10, "iid", "samples")
    assert (config.optimiser, config.primal_lr, config.batch_size, config.local_epochs) == ("adam", 1e-3, 128, 1)


@pytest.mark.parametrize("window", [1, 7])
def test_the_cnn_fits_any_window_and_steps_clients_together(window):
    assert build(dataset=numbered_log(count=800), window=window, task="auc", quantize="int8").engine.steps_together
