"""ByzFL's aggregators beside ours, set up so that the definitions agree."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from torch import Tensor

from fedminimax.federation.aggregators import rules

Rule = Callable[[Tensor], Tensor]


def byzfl(part: str) -> ModuleType:
    """Without running the package's own start-up, which wants its plotting libraries."""
    if not (specification := sys.modules.get("byzfl") or importlib.util.find_spec("byzfl")):
        raise SystemExit("ByzFL is not installed. Run: pip install --no-deps -r tests/oracles.txt")
    if "byzfl" not in sys.modules:
        sys.modules["byzfl"] = importlib.util.module_from_spec(specification)
    return importlib.import_module(f"byzfl.{part}")


def pairs(f: int, weiszfeld_iterations: int) -> dict[str, tuple[Rule, Rule]]:
    """Ours and theirs, by name."""
    theirs = byzfl("aggregators")
    return {
        "mean": (partial(rules.mean, f=f), theirs.Average()),
        "median": (partial(rules.median, f=f), theirs.Median()),
        "trimmed_mean": (partial(rules.trimmed_mean, f=f), theirs.TrMean(f)),
        "meamed": (partial(rules.meamed, f=f), theirs.Meamed(f)),
        # Its Krum counts one neighbour more than the paper's.
        "krum": (partial(rules.krum, f=f - 1), theirs.Krum(f)),
        "multi_krum": (partial(rules.multi_krum, f=f), theirs.MultiKrum(f)),
        "geometric_median": (partial(rules.geometric_median, f=f), theirs.GeometricMedian(1e-9, weiszfeld_iterations)),
        "centered_clipping": (
            partial(rules.centered_clipping, f=f, radius=2.0),
            lambda rows: theirs.CenteredClipping(tau=2.0)(rows),
        ),
        "mda": (partial(rules.mda, f=f), theirs.MDA(f)),
        "nnm": (partial(rules.nnm, f=f), theirs.NNM(f)),
        "arc": (partial(rules.arc, f=f), theirs.ARC(f)),
    }
