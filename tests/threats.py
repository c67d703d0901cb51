"""Runs that between them have every kind of state and randomness that the server keeps."""

from tests.support import NETWORKS

BUFFERS = {"model": f"{NETWORKS}:normalised", "partition": "iid"}
HOSTILE = {"clients": 9, "clients_per_round": 8, "drop_ratio": 0.25, "byzantine": 1}
PRIVATE = {"epsilon": 8, "privacy_seed": "test"}
LATE = {"max_delay": 3, "clients": 5, "byzantine": 1, "batch_size": 16, **BUFFERS}
THREATS = {
    "searching": HOSTILE
    | {"algorithm": "CODASCA", "attack": "little", "attack_factor": "search", "search_probes": 3}
    | {"aggregator": "centered_clipping", "pre_aggregator": ["bucketing"], "server_momentum": 0.5, **BUFFERS},
    "strata": {"clients": 60, "byzantine": 1, "attack": "empire", "aggregator": "centered_clipping"}
    | {"algorithm": "SCAFFOLD", "drop_ratio": 0.3, "partition": "label"},
    "dropping": HOSTILE | {"algorithm": "SCAFFOLD", "attack": "nan", "worker_momentum": 0.5, "weighting": "samples"},
    "everything": HOSTILE
    | PRIVATE
    | {"algorithm": "CDMA_ONE", "dp": "example", "attack": "label_flip", "aggregator": "trimmed_mean"}
    | {"model": "linear", "partition": "quantity", "clients": 8, "augment": True},
    "private clients": PRIVATE | {"dp": "client", "algorithm": "CDMA_ONE", "drop_ratio": 0.5},
    "step noise": HOSTILE
    | {"attack": "gaussian", "aggregator": "mda", "clip": 0.1, "step_epsilon": 5, "strata": False},
    "zeno++": LATE | {"filter": "zeno++", "refresh_every": 2, "zeno_slack": 0, "algorithm": "CODA_Plus", "prox": 0.1},
    "kardam": LATE | {"filter": "kardam", "attack": "gaussian", "attack_factor": 0.01, "seed": 1},
}
