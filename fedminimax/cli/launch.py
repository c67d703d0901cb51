"""What `launch.sh` runs: checks the flags, then starts a rank for each GPU or core of this machine or SLURM job.

As a batch script it starts itself on every node, and requeues the job at the time-limit warning.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from types import FrameType

from fedminimax.cli import program, train
from fedminimax.config import Config
from fedminimax.config.declaration import read_named
from fedminimax.config.values import whole
from fedminimax.distributed import slurm
from fedminimax.distributed.rank import cores
from fedminimax.distributed.signals import STOPPING
from fedminimax.errors import InputError, ReportedError
from fedminimax.runs.storage.resume import last_status

# Set for the launcher on each node.
ON_NODE = "FEDMINIMAX_BATCH_NODE"
GPUS_BY_TASK = (
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
)
# Once one node is done, the others have this long to follow.
SECONDS_FOR_STRAGGLERS = 60
MOST_CPU_RANKS = 8


def run_job(flags: list[str], progress: Callable[[], object]) -> int:
    """`progress` gives another value once the run has saved anything new."""
    received: list[int] = []
    step: subprocess.Popen[bytes] | None = None

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if step:
            step.send_signal(signal.SIGUSR1)  # srun passes this one on. It answers SIGTERM by killing its tasks.

    for number in STOPPING:
        signal.signal(number, stop)
    before = progress()
    if not received:
        step = _start_step(flags)
    status = step.wait() if step else 128 + received[0]
    status = status if status >= 0 else 128 - status
    if not (received and status > 128):
        return status
    if received[0] == signal.SIGUSR1:
        requeue(progressed=progress() != before)
    return 128 + received[0]


def _start_step(flags: list[str]) -> subprocess.Popen[bytes]:
    nodes, environment = os.environ["SLURM_JOB_NUM_NODES"], {**os.environ, ON_NODE: "1"}
    command = [sys.executable, "-m", "fedminimax.cli.launch", *flags]
    # The step has one task a node, and torchrun in it starts the ranks that the user asked for as tasks.
    if "SLURM_NTASKS" in os.environ or "SLURM_NTASKS_PER_NODE" in os.environ:
        environment["FEDMINIMAX_RANKS_PER_NODE"] = os.environ["SLURM_TASKS_PER_NODE"]
    # On the job's only node no step is needed, and a script may then start several launches side by side.
    if nodes != "1" or "SLURMD_NODENAME" not in os.environ:
        master = slurm.address_of(slurm.first_node(os.environ["SLURM_JOB_NODELIST"]))
        environment = {"MASTER_ADDR": master, "MASTER_PORT": str(_free_port()), **environment}
        options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
        options += ["--export=ALL", "--kill-on-bad-exit=0", f"--wait={SECONDS_FOR_STRAGGLERS}", "--quiet"]
        command = ["srun", *options, *_all_gpus(), *command]
        environment = {name: value for name, value in environment.items() if name not in GPUS_BY_TASK}
    try:
        return subprocess.Popen(command, env=environment, start_new_session=True)
    except OSError as error:
        raise InputError(f"this is a SLURM job, but srun does not start: {error.strerror}. Put it on PATH.") from None


def _all_gpus() -> list[str]:
    """A step inherits --gpus-per-task, which would leave each node's one task with one rank's GPUs."""
    if not (each := os.environ.get("SLURM_GPUS_PER_TASK")):
        return []
    kind, colon, count = each.rpartition(":")
    return [f"--gpus={kind}{colon}{int(count) * sum(slurm.counts(os.environ['SLURM_TASKS_PER_NODE']))}"]


def _free_port() -> int:
    with socket.create_server(("", 0)) as listener:
        return int(listener.getsockname()[1])


def requeue(progressed: bool) -> None:
    if not progressed and int(os.environ.get("SLURM_RESTART_COUNT") or 0):
        print("error: the job's time ran out before it trained a round. Submit it with more --time.", file=sys.stderr)
        return
    job = os.environ["SLURM_JOB_ID"]
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # One task's id is also the whole array's.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    print(f"Requeueing job {job}.", flush=True)
    if subprocess.run(["scontrol", "requeue", job]).returncode:
        print("error: SLURM would not requeue the job. Submit it again with the run's --out.", file=sys.stderr)


def main(words: list[str]) -> int:
    try:
        command, flags = program.split_command(words)
        on_node = os.environ.pop(ON_NODE, "")
        if command != "train" or program.only_prints(flags) or (slurm.is_one_of_several_tasks() and not on_node):
            return program.main(words)
        config = train.read(train.parser().parse(flags))
        if slurm.in_allocation() and not on_node:
            return run_job(flags, progress=lambda: last_status(config))
        return _start_ranks(config, flags, several_nodes=slurm.is_one_of_several_tasks())
    except ReportedError as error:
        return program.report(error)


def _start_ranks(config: Config, flags: list[str], several_nodes: bool) -> int:
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # launch.sh ignores it, and the ranks must not inherit that.
    ranks = _ranks(config.device)
    # torchrun would give each rank one thread, however many cores that leaves idle.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // ranks)))
    from fedminimax.distributed.torchrun import Node, torchrun

    node = None
    if several_nodes:
        node = Node(int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]), *slurm.meeting_point())
    return torchrun(ranks, ["-m", "fedminimax", *flags], max(30, config.timeout), node)


def _ranks(device: str) -> int:
    if chosen := os.environ.get("NPROC_PER_NODE"):
        return read_named("NPROC_PER_NODE", whole(1, 1024), chosen)
    if tasks := os.environ.get("FEDMINIMAX_RANKS_PER_NODE"):
        return slurm.counts(tasks)[int(os.environ.get("SLURM_NODEID", 0))]
    from fedminimax.distributed.devices import visible_gpus

    return (device != "cpu" and visible_gpus()) or min(cores(), MOST_CPU_RANKS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
