"""Reading SLURM's environment."""

import os
import re
import subprocess
import zlib

from fedminimax.errors import InputError

# Batch scripts and salloc's shell have step numbers from here up.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the range from which Linux hands out ports by itself.
PORTS = range(20_000, 30_000)


def in_allocation() -> bool:
    """In a batch script or salloc's shell, from which srun reaches all the job's nodes."""
    return "SLURM_JOB_ID" in os.environ and not _in_step()


def is_one_of_several_tasks() -> bool:
    # SLURM_NTASKS would not do: a batch script has it too, though it runs once.
    return _in_step() and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def array_share() -> tuple[int, int]:
    """This task's place in its job array, from 0, and the array's size. Outside an array it is the only one."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    task, first, last, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT"))
    if last - first + 1 != count:
        raise InputError("the tasks of this job array are not consecutive. Submit it with a range, as in --array=0-9.")
    return task - first, count


def counts(text: str) -> list[int]:
    """A number for each node: 2(x3),1 is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def first_node(nodes: str) -> str:
    """Of gpu[07-09,12],cpu1 it is gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def address_of(node: str) -> str:
    """A node's name need not be a host name. Where scontrol is missing, as in a container, it is taken for one."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return node
    return found[1] if (found := re.search(r"\bNodeAddr=(\S+)", shown)) else node


def meeting_point() -> tuple[str, int]:
    """Where the tasks of this step meet. They cannot yet talk, so the port follows from the job and step."""
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    address = os.environ.get("MASTER_ADDR") or address_of(first_node(os.environ["SLURM_STEP_NODELIST"]))
    return address, int(os.environ.get("MASTER_PORT") or PORTS[zlib.crc32(step.encode()) % len(PORTS)])


def _in_step() -> bool:
    return 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) < FIRST_SPECIAL_STEP
