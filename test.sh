#!/usr/bin/env bash
# Sets up what is missing, then runs the tests. Other arguments go to pytest.
#   ./test.sh                  all but the tests that are marked slow
#   ./test.sh --all            every test
#   ./test.sh tests/privacy    every test in that file or folder
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
tier=(-m "not slow")
arguments=()
for argument; do
    if [[ $argument == --all || $argument == tests/* ]]; then tier=(); fi
    if [[ $argument != --all ]]; then arguments+=("$argument"); fi
done

python=$(scripts/find-python dev)
unset PYTHONDONTWRITEBYTECODE # The tests start Python some hundred times.
exec "$python" -m pytest --numprocesses 2 --dist worksteal "${tier[@]}" "${arguments[@]}"
