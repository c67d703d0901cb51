"""The names in a run's folder. They are reserved in every run, whatever its settings, since readers go by them."""

import re
from dataclasses import dataclass
from typing import Any, Self

from fedminimax.config.code_digests import digests_of
from fedminimax.config.model_files import BEST, FOR_SITES, LAST, OWN_THRESHOLD, PERSONAL, PERSONAL_FIGURES
from fedminimax.config.privacy import PRIVATE, has_private_part
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role
from fedminimax.config.specs import Spec
from fedminimax.config.user_code import Reference
from fedminimax.runs.storage.lock import LOCK

STATUS = "status.json"
CONFIG = "config.toml"
NOTICE = "DO-NOT-SHARE.txt"
RELEASES = "releases.json"
TRAINING_RELEASES = "training-releases.json"
NEAREST, BESIDE = "nearest.png", "beside.png"
ROW_RECORD = "rows.safetensors"
SENT, SENT_PAGE = "sent.jsonl", "sent.html"
CHECKPOINT = "checkpoint"
SECRET = f"{CHECKPOINT}/privacy.secret"
# What a site has spent and has helped to open. No command removes these.
ACCOUNTS = ("privacy.json", "masks.jsonl")

# The files that grow, or that a user may edit or mend, and how each begins. Any other file is listed by its digest.
OPENINGS = {
    LOCK: "",
    STATUS: "",
    CONFIG: "format = ",
    "metrics.csv": "round,",
    "study.csv": "round,train_loss,honest_norm",
    "agreement.json": "{",
    "sites.csv": "round,site,",
    "sites.log": "",
    SENT: '{"format": ',
    **dict.fromkeys(ACCOUNTS, ""),
}
# What describes the model that a run has delivered, and is no longer true once it trains on or delivers another.
RESULTS = (
    "report.json",
    "folds.csv",
    "baselines.csv",
    "references.csv",
    PERSONAL_FIGURES,
    PERSONAL,
    FOR_SITES,
    OWN_THRESHOLD,
    "classes.png",
    "columns.png",
    "pairs.png",
    NEAREST,
    BESIDE,
)
FILES = (*OPENINGS, *RESULTS, LAST, BEST, "partition.png", NOTICE, RELEASES, TRAINING_RELEASES, ROW_RECORD)

# The rest are regular expressions for whole names, so that a copy such as server-000010-good.safetensors fits none.
SAMPLES = r"samples-(\d{6}|[1-9]\d{6,})\.png"
EVENTS = r"events\.out\.tfevents\.\d+\.fedminimax"
FOLDS = r"fold-\d+"
PARTS = (PRIVATE, FOLDS, "pooled", r"alone(-\d+)?")
CHECKPOINT_MANIFESTS = r"round-\d{6,}\.json"
CHECKPOINT_FILES = {
    CHECKPOINT_MANIFESTS: '{"format": ',
    rf"{CHECKPOINT_MANIFESTS}(\.fedminimax)?\.partial": "",
    r"server-\d{6,}\.safetensors": "",
    r"clients-\d{10,}-[0-9a-f]{32}\.safetensors": "",
    r"metrics-[ab]\.jsonl": "",
}
# Where the two ends of a study keep tensors from round to round. These are named by an order's number or a digest.
SHELVES = ("sums", "states", "replies")
SHELVED = r"([0-9a-f]{16}){1,2}\.safetensors"
# These files come and go in every round, and ranks write them side by side. So a run lists their patterns, with how
# such a file begins, when it takes its folder. They are cleared in this order.
PATTERNS = {
    re.escape(SECRET): "",
    **{f"{CHECKPOINT}/{pattern}": opening for pattern, opening in CHECKPOINT_FILES.items()},
    **{f"{shelf}/{SHELVED}": "" for shelf in SHELVES},
    EVENTS: "",
}


@dataclass(frozen=True, kw_only=True)
class FolderSpec(Spec):
    """Where a run's folder is, which data it must stay apart from, and which code its status names."""

    out: str
    overwrite: bool
    dataset: str
    test_data: str
    task: str
    algorithm: str
    dp: str
    statistics_epsilon: float
    # The digests of the user's own code, by which a report tells an edited part's runs from the earlier ones.
    code: frozenset[str]

    @classmethod
    def of(cls, config: Any, **resolved: Any) -> Self:
        parts = set(with_role(Role.CODE))
        if isinstance(config.dataset, Reference):  # Its digest could depend on the rows, and a status may be shared.
            parts.remove("dataset")
        return super().of(config, code=frozenset(digests_of(config, parts).values()), **resolved)

    @property
    def has_private_part(self) -> bool:
        return has_private_part(self, self.dataset)


def is_a_runs_name(name: str) -> bool:
    return name in FILES or re.fullmatch(SAMPLES, name) is not None
