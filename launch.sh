#!/usr/bin/env bash
# Sets up what is missing, then trains under torchrun: ./launch.sh --algorithm CODASCA
# It is also the batch script: sbatch --nodes=2 launch.sh --algorithm CODASCA
# NPROC_PER_NODE sets the number of ranks on a node (default: one per GPU, or per core up to 8).
#SBATCH --job-name=fedminimax
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
trap '' USR1 # Until Python can handle it, the time-limit warning must not end the job.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ! -x $checkout/scripts/find-python && -n ${SLURM_JOB_ID:-} ]]; then
    # sbatch runs a copy of this file. Some releases of SLURM show the arguments after the original's path.
    submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
    checkout=${submitted%%/launch.sh*}
    [[ -x $checkout/scripts/find-python ]] || checkout=$SLURM_SUBMIT_DIR
fi
if [[ ! -x $checkout/scripts/find-python ]]; then
    echo "error: launch.sh cannot find its checkout. Run or submit the file that is in the checkout." >&2
    exit 2
fi
python=$("$checkout/scripts/find-python")
exec "$python" -m fedminimax.cli.launch "$@"
