"""Replies in 16 bits, by themselves and around another compressor."""

import math

import pytest
import torch

from tests.support import build, play

# One step at the rate 0.02 from z = 0, so client i's update is −0.02 times the field's constant term.
SADDLE = {"task": "saddle", "algorithm": "Local_SGDA", "rounds": 1, "local_steps": 1, "reply_precision": "bf16"}


def first_updates(parts):
    return -0.02 * parts.task.dataset.train.values[:, :, -1] * torch.tensor([1] * 5 + [-1] * 5)


def test_by_themselves_they_are_rounded_and_clients_keep_nothing():
    parts = build(**SADDLE)
    torch.testing.assert_close(play(parts).z, first_updates(parts).bfloat16().double().mean(0), rtol=1e-12, atol=0)
    assert not parts.worker.store.blank.numel()


def test_around_a_compressor_error_feedback_keeps_what_the_rounding_has_left_out():
    parts = build(**SADDLE, compress="randk:1")
    updates = first_updates(parts)
    rounded = updates.bfloat16().double()
    torch.testing.assert_close(play(parts).z, rounded.mean(0), rtol=1e-12, atol=0)
    kept = torch.stack([parts.worker.store.read(client)[0] for client in range(len(updates))])
    torch.testing.assert_close(kept, updates - rounded, rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("compress", "size"),
    [("randk:0.5", 2 * 5), ("topk:0.3", (2 + 2) * math.ceil(0.3 * 10)), ("bits:4", 2 + 4 * 256 // 8)],
)
def test_the_floats_of_a_message_take_two_bytes_and_its_integers_stay(compress, size):
    parts = build(**SADDLE, compress=compress, error_feedback=False)
    assert play(parts).z.isfinite().all()
    assert parts.server.ledger.bytes_up == len(parts.partition) * size
