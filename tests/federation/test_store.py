import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fedminimax.compute import store as store_module
from fedminimax.compute.store import ClientStore
from fedminimax.federation.sampling import cohort
from tests.support import build, play

BLANK = torch.zeros(2, 3)


def row(client, round):
    return torch.arange(6.0).view(2, 3) + client + 100 * round + 1


def store_in(folder, rows_in_memory):
    store = ClientStore(BLANK, rows_in_memory * BLANK.nbytes)
    store.folder = folder
    return store


def visit(store, clients, round):
    for client in clients:
        store.stage(client, row(client, round))
    store.commit(round)


def test_the_store_is_a_dictionary_whatever_is_on_disk(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(store_module, "SHARD_BYTES", 4 * BLANK.nbytes)

    @given(st.lists(st.tuples(st.sets(st.integers(0, 11)), st.booleans()), max_size=12), st.integers(0, 8))
    def check(rounds, rows_in_memory):
        folder = tmp_path_factory.mktemp("store")
        store, expected = store_in(folder, rows_in_memory), dict.fromkeys(range(12), BLANK)
        for round, (clients, flush) in enumerate(rounds):
            visit(store, clients, round)
            expected |= {client: row(client, round) for client in clients}
            if flush:
                store.flush()
            torch.testing.assert_close({client: store.read(client) for client in expected}, expected)

        files = [shard.file for shard in store.flush()]
        assert sum(len(load_file(path)["rows"]) for path in folder.iterdir()) <= 2 * 12
        odd = store_in(folder, 0)
        odd.adopt(files, lambda client: client % 2 == 1, pinned=True)
        assert all(torch.equal(odd.read(client), expected[client] if client % 2 else BLANK) for client in expected)
        store.close()
        assert not list(folder.iterdir())

    check()


def test_only_the_clients_that_changed_are_written(tmp_path):
    store = store_in(tmp_path, 100)
    visit(store, range(10), round=0)
    (first,) = store.flush()
    visit(store, (7, 2), round=1)
    same, second = store.flush()
    assert same is first
    written = load_file(tmp_path / second.file.name)
    assert written["clients"].tolist() == [2, 7]
    assert torch.equal(written["rows"], torch.stack([row(2, 1), row(7, 1)]))


def test_spilling_does_not_change_a_run():
    ends = [play(build(algorithm="CODASCA", rounds=8, clients=10, client_memory=memory)).z for memory in (0, 1024)]
    assert torch.equal(*ends)


def test_only_visited_clients_are_stored():
    parts = build(algorithm="SCAFFOLD", partition="shared", clients=1_000_000, rounds=3)
    play(parts)
    stored = {client for shard in parts.worker.store.flush() for client in shard.places}
    assert stored == {client for round in range(3) for client in cohort(parts.config, round, "train 1")}
