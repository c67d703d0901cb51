#!/usr/bin/env bash
# Sets up what is missing, then runs the tests. Other arguments go to pytest.
#   ./test.sh                  all but the tests that are marked slow
#   ./test.sh --all            every test
#   ./test.sh tests/privacy    every test in that file or folder
#   ./test.sh --standin        the tests that need a GPU, on a stand-in for one
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
tier=(-m "not slow")
workers=2
arguments=()
for argument; do
    case $argument in
        # The slow tests often wait for a timeout or a scheduler, and a third worker then has the core.
        --all) tier=() workers=3 ;;
        --standin) arguments+=(-p tests.standin.plugin -m gpu) ;;
        tests/*) tier=() arguments+=("$argument") ;;
        *) arguments+=("$argument") ;;
    esac
done

python=$(scripts/find-python dev)
unset PYTHONDONTWRITEBYTECODE # The tests start Python some hundred times.
exec "$python" -m pytest --numprocesses "$workers" --dist worksteal "${tier[@]}" "${arguments[@]}"
