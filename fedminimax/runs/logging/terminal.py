"""What a run says as it trains: a bar on a terminal, and plain lines anywhere else."""

import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedminimax.config.model_files import BEST
from fedminimax.runs.logging.recorder import Ending, Opening, Row
from fedminimax.runs.logging.summary import describe_report, figures
from fedminimax.statistics.absence import Absent, describe_absent
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, FEWEST_TO_CHOOSE, Evaluation
from fedminimax.utils.meter import warn

LAYOUT = "{percentage:3.0f}%|{bar}| round {n}/{total}, {remaining} left{postfix}"


class Terminal:
    def __init__(self, folder: Path, rounds: int, serving: bool = False) -> None:
        self._folder, self._rounds = folder, rounds
        self._command = "the same `fedminimax serve`, with" if serving else "fedminimax"
        self._bar = tqdm(disable=True)
        # That of this launch's scores, once it has any.
        self._network = ""
        # A private run delivers the threshold that noisy counts give. These parts of the report are exact, at that one.
        self.of_shared_model: dict[str, Any] = {}

    def begin(self, opening: Opening, warnings: list[str]) -> None:
        for warning in warnings:
            warn(warning)
        print(opening.description)
        print(f"{'out':<8} {self._folder}")
        if opening.saved:
            print(f"Resuming from round {opening.round}.")
        sys.stdout.flush()
        self._open_bar(opening.round, leave=True)

    def round_done(self) -> None:
        self._bar.update()

    def evaluated(self, round: int, metrics: Row, evaluation: Evaluation) -> None:
        if evaluation.method and (not round or evaluation.network != self._network):
            tqdm.write(f"{'scores':<8} {evaluation.method}", file=sys.stdout)
        self._network = evaluation.network
        shown = _with_absent(metrics, evaluation.absent, self._network)
        if not self._bar.disable:
            self._bar.set_postfix_str(shown)
            return
        elapsed, done = time.perf_counter() - self._start, round - self._first
        left = f"  {tqdm.format_interval(elapsed * (self._rounds - round) / done)} left" if done else ""
        print(f"round {round:>{len(str(self._rounds))}}/{self._rounds}  {shown}{left}", flush=True)

    def say(self, text: str) -> None:
        print(text, flush=True)

    def close(self) -> None:
        self._bar.close()

    def end(self, ending: Ending, round: int, seconds: float, method: str, resumable: bool) -> None:
        folder = shlex.quote(str(self._folder))
        if ending.report:
            print(describe_report({**ending.report, **self.of_shared_model}))
        if ending.state == "finished":
            early = f", {ending.reason}" if ending.reason else ""
            chosen = f". In round {ending.model_round}" if ending.model_round != round else ""
            shown = _with_absent(ending.metrics, ending.absent, self._network or method)
            print(f"Finished round {round} after {seconds:.1f} s of training{early}{chosen}: {shown}")
        elif ending.state == "interrupted":
            resume = f" To go on: {self._command} --out {folder}" if resumable else ""
            print(f"Stopped by {ending.reason} after round {round}.{resume}", file=sys.stderr)
        if ending.best_round is not None:
            delivered = _which_is_delivered(ending, round)
            print(f"Best by validation: round {ending.best_round}, in {BEST}. {delivered}".strip())
            if ending.have_sites_changed:
                print("The comparison began again whenever other sites answered, since their rows differ.")
        if ending.note:
            print(ending.note)
        if method:
            print(f"Scored with: {method}")
        print(f"Run folder: {self._folder}\nTo see it: tensorboard --logdir {folder}", flush=True)
        if ending.shortfall:
            warn(ending.shortfall)

    def _open_bar(self, first: int, leave: bool) -> None:
        self._first, self._start = first, time.perf_counter()
        style: dict[str, Any] = {"bar_format": LAYOUT, "dynamic_ncols": True, "leave": leave}
        self._bar = tqdm(initial=first, total=self._rounds, file=sys.stdout, disable=None, **style)


class BriefTerminal(Terminal):
    """For one run among several: a bar while it lasts, and a line at the end."""

    def __init__(self, title: str, rounds: int) -> None:
        super().__init__(Path(), rounds)
        self._title = title

    def begin(self, opening: Opening, warnings: list[str]) -> None:
        self._open_bar(opening.round, leave=False)

    def evaluated(self, round: int, metrics: Row, evaluation: Evaluation) -> None:
        self._network = evaluation.network

    def end(self, ending: Ending, round: int, seconds: float, method: str, resumable: bool) -> None:
        if ending.state == "finished":
            print(f"{self._title}: {_headline(ending, self._network or method)}", flush=True)
        if ending.shortfall:
            warn(f"{self._title}: {ending.shortfall}")


class QuietTerminal(BriefTerminal):
    """Only warnings."""

    def say(self, text: str) -> None: ...

    def begin(self, opening: Opening, warnings: list[str]) -> None:
        for warning in () if self._title else warnings:
            warn(warning)

    def end(self, ending: Ending, round: int, seconds: float, method: str, resumable: bool) -> None:
        if ending.shortfall:
            warn(": ".join(filter(None, [self._title, ending.shortfall])))
        if lack := describe_absent(ending.absent):
            warn(f"in round {ending.model_round}, {lack}.")


def _with_absent(metrics: Mapping[str, float], absent: Absent, network: str) -> str:
    shown, lack = figures(metrics, network), describe_absent(absent)
    return f"{shown}  ({lack})" if lack else shown


def _headline(ending: Ending, network: str) -> str:
    """A generator's test_fid may be by another network than its other scores."""
    headline = ending.headline
    if "test_fid" not in headline:
        return figures(headline, network)
    on_test = figures({"test_fid": headline.pop("test_fid")}, ending.report["test_images"]["scored_with"])
    return f"{figures(headline, network)}  {on_test}"


def _which_is_delivered(ending: Ending, round: int) -> str:
    if ending.model == BEST:
        return "That model is delivered."
    if ending.state != "finished" or ending.best_round == round:
        return ""
    if ending.best_round == 0:
        return "The last model is delivered."
    if ending.is_personalised:
        return "The last model is delivered, because the clients' own models go with that one."
    needed = f"{FEWEST_TO_CHOOSE} rows, and {FEWEST_OF_A_SIDE} of the rarer side or of each group"
    return f"The last model is delivered, because the validation rows are too few to go by. That takes {needed}."
