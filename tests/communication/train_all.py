"""Trains every run of a JSON file, on however many ranks it is started with."""

import json
import sys
from pathlib import Path

from fedminimax import Config, train

for name, settings in json.loads(Path(sys.argv[1]).read_text()).items():
    train(Config(**settings, out=Path(sys.argv[2], name)))
