import math
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies

from fedminimax import Config
from fedminimax.data.schema import Layout, Survey
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.tallies import SHAPE
from fedminimax.data.tabular.table_pooling import TablePooling
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import wire
from fedminimax.sites.summaries import checked_summary_in
from fedminimax.sites.wire import ClosedError, MalformedError, Message
from tests.support import CHECKOUT, execute


def test_large_tensors_cross_in_bounded_frames():
    tensors = {"large": torch.randn(700, 1000).T, "half": torch.randn(3).bfloat16(), "none": torch.empty(0, 4)}
    tensors |= {"count": torch.tensor(7), "mask": torch.tensor([True, False]), "exact": torch.randn(1 << 18)}
    message = pb.Answer(number=5, refusal=pb.Refusal(reason="long" * 400_000))
    frames = list(wire.frames(Message(message, tensors)))
    assert len(frames) == 6
    assert max(map(len, frames)) < wire.MOST_FRAME_BYTES
    stream = iter(frames * 2)
    for _ in range(2):
        arrived = wire.receive(stream, pb.Answer, 4 << 20)
        assert arrived.message == message
        torch.testing.assert_close(arrived.tensors, tensors, rtol=0, atol=0)
    with pytest.raises(ClosedError):
        wire.receive(iter(frames[:-1]), pb.Answer, 4 << 20)


def tensor(dtype="float32", *shape):
    return pb.Tensor(name="t", dtype=dtype, shape=shape)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"version": 1}, "protocol version 1, where this release speaks 2"),
        ({"message_bytes": 1 << 30}, "oversized"),
        ({"tensors": [tensor("float32", 26)]}, "oversized"),
        ({"tensors": [tensor("float32", 0, *[1 << 31] * 7)]}, "oversized"),
        ({"tensors": [tensor("object", 1)]}, "unknown type"),
        ({"tensors": [tensor("uint8", 1)] * 2, "piece": b"a"}, "not as its first frame says"),
        ({"piece": b"more"}, "not as its first frame says"),
        ({"message_bytes": 2, "piece": b"\xff\xff"}, "cannot be decoded"),
        ({"message_bytes": 2}, "an empty frame"),
    ],
)
def test_a_bad_frame_is_refused(frame, message):
    with pytest.raises(MalformedError, match=message):
        wire.receive(iter([pb.Frame(**{"version": wire.VERSION} | frame).SerializeToString(), b""]), pb.Answer, 100)


@given(strategies.integers(0, 60), strategies.binary(min_size=1, max_size=3))
def test_a_damaged_frame_raises_nothing_else(place, damage):
    (frame,) = wire.frames(Message(pb.Answer(number=1, reply=pb.Reply(reports={"loss": 1})), {"t": torch.ones(2)}))
    try:
        arrived = wire.receive(iter([frame[:place] + damage + frame[place + len(damage) :]]), pb.Answer, 8)
    except (MalformedError, ClosedError):
        return
    assert sum(each.nbytes for each in arrived.tensors.values()) <= 8


@pytest.mark.parametrize(
    "column",
    [
        {"name": "other"},
        {"present": 9},
        {"kind": "code"},
        {"moments": [float("nan"), 1]},
        {"moments": [1]},
        {"categories": {"a": 11}},
        {"bins": [{"rows": 6, "mean": 1}, {"rows": 5, "mean": 2}]},
        {"bins": [{"rows": 0, "mean": 1}]},
        {"bins": [{"rows": 5, "mean": float("nan")}]},
        {"bins": [{"rows": 5, "mean": 1, "deviation": -1}]},
        {"bins": [{"rows": 5, "mean": 1, "deviation": float("inf")}]},
        {"kind": "date", "bins": [{"rows": 5, "mean": 1e30}]},
        {"kind": "date", "timed": 11},
        {"tally": {"sums": [1, 2], "deviation": 1}},
        {"tally": {"sums": [0] * math.prod(SHAPE), "deviation": 1}},
    ],
)
def test_impossible_statistics_are_refused(column):
    def summary(**changes):
        columns = [pb.Column(**{"name": "age", "kind": "number", "present": 10} | changes)]
        return pb.Summary(labels=[pb.Label(name="yes", train=10)], columns=columns)

    pooling = TablePooling(DataSpec.of(Config(dataset="table-at-sites")), Survey(Layout(["age", "ill"], True)))
    checked_summary_in(summary(), pooling, is_outline=False)
    with pytest.raises(MalformedError):
        checked_summary_in(summary(**column), pooling, is_outline=False)


@pytest.mark.skipif(not shutil.which("protoc"), reason="needs protobuf-compiler")
def test_the_generated_code_is_that_of_the_proto_file():
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    def plain(content):
        (file,) = FileDescriptorSet.FromString(content).file
        for message in file.message_type:
            for field in (field for each in (message, *message.nested_type) for field in each.field):
                field.ClearField("json_name")
        return file.SerializeToString()

    execute("protoc", f"-I{CHECKOUT}", "--descriptor_set_out=set", "fedminimax/sites/protocol.proto", check=True)
    assert plain(Path("set").read_bytes()) == pb.DESCRIPTOR.serialized_pb
