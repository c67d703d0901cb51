#!/usr/bin/env bash
# Sets up what is missing, then runs the tests. Arguments go to pytest.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
python=$(scripts/find-python dev)
unset PYTHONDONTWRITEBYTECODE # The tests start Python some hundred times.
exec "$python" -m pytest --numprocesses 2 --dist worksteal "$@"
