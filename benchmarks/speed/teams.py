"""Contenders as processes of their own, so that none inherits another's threads or heap."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import environments
from fedminimax.errors import flag


class Side(NamedTuple):
    kind: str  # ours, plain, floor, pfl, or Opacus with one of its modes
    ranks: int = 1
    threads: int = 2
    # A switch of ours, and its value.
    switch: tuple[str, bool] | None = None
    # Another checkout, whose code runs in the place of this one's.
    checkout: Path | None = None

    def settings_for(self, settings: dict[str, Any]) -> dict[str, Any]:
        """An earlier checkout lacks the newer settings. The race notices if it then does other work."""
        settings = settings | dict([self.switch] if self.switch else [])
        if not self.checkout:
            return settings
        declared = (self.checkout / "fedminimax/config/settings.py").read_text("utf-8")
        return {name: value for name, value in settings.items() if f"    {name}: " in declared}

    def __str__(self) -> str:
        name = {"ours": "fedminimax", "plain": "plain loop"}.get(self.kind, self.kind)
        if self.checkout:
            name += f" in {self.checkout.name}"
        if self.switch:
            name += f" `{flag(self.switch[0])} {str(self.switch[1]).lower()}`"
        return name if (self.ranks, self.threads) == (1, 2) else f"{name} {self.ranks}×{self.threads}"


class Team:
    def __init__(self, side: Side, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        checkout = str(side.checkout or Path(__file__).absolute().parents[2])
        if side.kind == "pfl":
            python, search_path = str(environments.python("pfl")), checkout
        else:
            python, search_path = sys.executable, os.pathsep.join([checkout, *sys.path[1:]])
        shared = os.environ | {"OMP_NUM_THREADS": str(side.threads), "PYTHONPATH": search_path}
        if side.ranks > 1:
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(side.ranks))
            # pfl looks for torchrun's run id.
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "benchmark"}
        self._ranks = [
            subprocess.Popen(
                [python, "-m", "benchmarks.speed.contender"],
                env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder,
                text=True,
            )
            for rank in range(side.ranks)
        ]

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Every rank's answer."""
        for rank in self._ranks:
            print(json.dumps([method, *arguments]), file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() for rank in self._ranks if rank.stdout]
        if not all(lines):
            raise SystemExit(f"a contender failed at {method}{arguments}")
        return list(map(json.loads, lines))

    def close(self) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.wait()
