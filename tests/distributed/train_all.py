"""Trains every run of a JSON file, on however many ranks it is started with."""

import json
import math
import shutil
import sys
from pathlib import Path

from fedminimax import Config, train
from fedminimax.distributed.rank import this_rank
from fedminimax.training.checkpoint_policy import CheckpointPolicy, StopDecision

usual_decision = CheckpointPolicy.decision
for settings in json.loads(Path(sys.argv[1]).read_text()):
    if (original := settings.pop("copy_of", None)) and this_rank().number == 0:
        shutil.copytree(original, settings["out"])
    last = settings.pop("stop_after", math.inf)
    CheckpointPolicy.decision = lambda policy, round, last=last: (
        usual_decision(policy, round) if round < last else StopDecision(out_of_time=True)
    )
    train(Config(**settings, charts=False))
