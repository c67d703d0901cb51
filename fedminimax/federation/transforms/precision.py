"""Replies in 16 bits."""

from dataclasses import replace

import torch

from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.transforms import ReplyTransform, Senders


class HalfPrecision(ReplyTransform):
    feature = Feature(
        "`--reply-precision bf16`",
        lambda reply_precision: reply_precision == "bf16",
        rules_out=[Capability.WHOLE_REPLIES],
    )
    summed_as = torch.bfloat16

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        return replace(replies, vectors={name: rows.bfloat16() for name, rows in replies.vectors.items()})

    def decode(self, replies: Replies, request: Request) -> Replies:
        return replace(replies, vectors={name: rows.float() for name, rows in replies.vectors.items()})
