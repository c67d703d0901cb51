#!/usr/bin/env bash
# Sets up what is missing, then trains under torchrun: ./launch.sh --algorithm CODASCA
# NPROC_PER_NODE sets the number of ranks (default: one per GPU, or per core up to 8).
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=$("$checkout/scripts/find-python")
exec "$python" -m fedminimax.cli.launch "$@"
