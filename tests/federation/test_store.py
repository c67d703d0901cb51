import torch

from fedminimax.federation.sampling import cohort
from fedminimax.federation.store import ClientStore
from tests.support import build, play


def test_rows_past_the_memory_limit_come_back_from_disk(tmp_path):
    store = ClientStore(torch.zeros(2, 3), memory_bytes=2 * 24)
    store.spill_folder = tmp_path
    for round, clients in enumerate([range(5), (1, 3)]):
        for client in clients:
            store.stage(client, torch.arange(6.0).view(2, 3) + client + 100 * round)
        store.commit(round)
    assert [store.read(client)[1, 2].item() for client in range(6)] == [5, 106, 7, 108, 9, 0]
    assert store.rounds == {0: 0, 1: 1, 2: 0, 3: 1, 4: 0}
    assert len(store._in_memory) == 2
    assert not list(tmp_path.iterdir())
    store.close()


def test_spilling_does_not_change_a_run():
    ends = [play(build(algorithm="CODASCA", rounds=8, clients=10, client_memory=memory)).z for memory in (0, 1024)]
    assert torch.equal(*ends)


def test_only_visited_clients_are_stored():
    parts = build(algorithm="SCAFFOLD", partition="shared", clients=1_000_000, rounds=3)
    play(parts)
    assert parts.worker.store.rounds == {c: t for t in range(3) for c in cohort(parts.config, t, "train 1")}
