"""Below the code that builds a run, a component takes only the settings that it uses."""

import ast

from tests.support import CHECKOUT

PACKAGE = CHECKOUT / "fedminimax"
BUILDERS = (
    *("__init__.py", "cli/", "config/", "experiments/sweeps/plan.py", "experiments/sweeps/first_format.py"),
    *(f"training/{name}.py" for name in ("entry", "build", "launch", "folds", "baselines", "parent", "description")),
    *("federation/build_server.py", "federation/compatibility.py"),
    # It works out, for both ends of a study, what a task may ask of the rows.
    "training/access.py",
    "training/finishing.py",
    # It tries a failed run's settings with a change, before it advises that change.
    "training/advice.py",
    # It says with which settings a study is tried before its sites have joined.
    "training/trial_settings.py",
    # They store, compare or reopen a run's settings.
    *("runs/storage/resume.py", "runs/storage/saved.py", "runs/storage/row_replay.py", "inference/rows.py"),
    "runs/storage/behaviour.py",
    # They set up the two ends of a study, and send or show its settings.
    *(f"sites/coordinator/{name}.py" for name in ("serve", "preflight", "coordination")),
    *("sites/terms.py", "sites/site/client.py", "sites/site/consent.py", "sites/site/joining.py"),
    "sites/site/disclosure.py",
)


def imports_config(path):
    imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    return any(alias.name == "Config" for node in imports for alias in node.names)


def test_only_builders_and_tasks_take_the_whole_settings():
    takers = [path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if imports_config(path)]
    assert "training/build.py" in takers
    assert [name for name in takers if not name.startswith((*BUILDERS, "tasks/"))] == []
