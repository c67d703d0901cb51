"""Planted faults, which a GPU refuses and so the stand-in must."""

import pytest
import torch
from torch import nn

from fedminimax.utils.randomness import exact_kernels
from tests.standin.plugin import take_refusals
from tests.support import NO_GPU, ON_THE_STANDIN

pytestmark = pytest.mark.skipif(not ON_THE_STANDIN, reason=f"{NO_GPU} (the stand-in)")


def recorded(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, work()
    finally:
        graph.capture_end()


def without_waiting(work):
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


FAULTS = {
    "same device": lambda x: x + torch.ones(3),
    "for generator": lambda x: x.normal_(generator=torch.Generator()),
    "self of index is on cpu": lambda x: torch.ones(3)[x.long()],
    "not implemented for": lambda x: x.long() @ x.long(),
    "synchronizing.*_local_scalar_dense": lambda x: without_waiting(x.sum().item),
    "synchronizing.*mask": lambda x: without_waiting(lambda: x[x > 0]),
    "synchronizing.*to the host": lambda x: without_waiting(x.cpu),
    "stream is capturing": lambda x: recorded(lambda: x[[0, 2]]),
    "only be called in training": lambda x: nn.GRU(3, 1).cuda().eval()(x[None])[0].sum().backward(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_and_noted(message):
    with pytest.raises(RuntimeError, match=message):
        FAULTS[message](torch.ones(3, device="cuda"))
    assert len(take_refusals()) == 1


def test_a_kernel_that_does_not_repeat_itself_is_noted():
    x = torch.ones(3, device="cuda")
    with exact_kernels(), pytest.warns(UserWarning, match="deterministic"):
        x.long().bincount(x)
    assert len(take_refusals()) == 1


def test_a_graph_reads_its_tensors_anew_and_keeps_pythons_numbers():
    x, factors = torch.ones(3, device="cuda"), [2]
    graph, product = recorded(lambda: x * factors[0])
    x.fill_(5)
    factors[0] = 3
    graph.replay()
    assert product.tolist() == [10, 10, 10]
