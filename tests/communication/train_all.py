"""Trains every run of a JSON file, on however many ranks it is started with."""

import json
import sys
from pathlib import Path

from fedminimax import Config, train

for settings in json.loads(Path(sys.argv[1]).read_text()):
    train(Config(**settings, charts=False))
