"""Every algorithm must work when its clients live in a second instance that shares nothing but bytes."""

import json

import pytest
import safetensors.torch
import torch

from fedminimax.federation.messages import Rates, Replies, Request
from tests.support import DISTINCT_ALGORITHMS, NETWORKS, TO_ROUNDING, build, gap, play


def through_bytes(message):
    """The message's fields, after a trip through JSON and safetensors."""
    tensors = {}

    def put(tensor):
        tensors[key := str(len(tensors))] = tensor.contiguous().clone()
        return {"$tensor": key}

    header = json.dumps(vars(message), default=put)
    arrived = safetensors.torch.load(safetensors.torch.save(tensors))
    return json.loads(header, object_hook=lambda table: arrived[table["$tensor"]] if "$tensor" in table else table)


class Remote:
    def __init__(self, worker):
        self.worker = worker

    def deliver(self, request, cohort):
        for client in cohort:
            fields = through_bytes(request)
            for replies in self.worker.answer(Request(**fields | {"rates": Rates(*fields["rates"])}), client[None]):
                yield Replies(**through_bytes(replies))

    def commit(self, round):
        self.worker.store.commit(round)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", f"{NETWORKS}:normalised"], ids=["fused", "with buffers"])
@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_same_model_through_serialised_requests(algorithm, model):
    settings = {
        "algorithm": algorithm,
        "model": model,
        "fuse": model == "mlp",
        "rounds": 5,
        "local_steps": 3,
        "clients": 6,
        "l2": 0.1,  # Adam would magnify the rounding errors of a bias that BatchNorm cancels.
    }
    settings |= {"clients_per_round": 4, "drop_ratio": 0.5, "prox": 0.1, "stage_steps": 6, "snapshot_rounds": 2}
    direct, coordinator, site = (build(**settings) for _ in range(3))
    server = coordinator.server
    server.channel.transport = Remote(site.worker)

    state = play(coordinator, server)
    assert gap(state.z, play(direct).z) < TO_ROUNDING
    torch.testing.assert_close(server.buffers, direct.server.buffers)
    assert server.ledger.totals() == direct.server.ledger.totals()
    assert all(isinstance(value, torch.Tensor | int | float) for value in vars(state).values())
