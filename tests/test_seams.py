"""A component takes only the settings that it uses, and knows nothing of the parts that it need not know."""

import ast
import re

from fedminimax.config.catalog import TASKS
from tests.support import CHECKOUT

PACKAGE = CHECKOUT / "fedminimax"
BUILDERS = (
    *("__init__.py", "cli/", "config/", "experiments/sweeps/plan.py", "experiments/sweeps/earlier_formats.py"),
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
    "training/origins.py",
    # They set up the two ends of a study, and send or show its settings.
    *(f"sites/coordinator/{name}.py" for name in ("serve", "preflight", "coordination", "validating")),
    *("sites/terms.py", "sites/site/client.py", "sites/site/consent.py", "sites/site/joining.py"),
    *("sites/site/disclosure.py", "sites/site/validator.py", "sites/site/alone.py", "sites/validation/terms.py"),
)


def imports_config(path):
    imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    return any(alias.name == "Config" for node in imports for alias in node.names)


def test_only_builders_and_tasks_take_the_whole_settings():
    takers = [path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if imports_config(path)]
    assert "training/build.py" in takers
    assert [name for name in takers if not name.startswith((*BUILDERS, "tasks/"))] == []


def words_in_strings(source):
    """Return the words of the strings that the code uses, which leaves out its docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    texts = (text.lower().replace("robust rule", "") for text in constants if isinstance(text, str))
    return {word for text in texts for word in re.findall(r"[a-z0-9-]+", text)}


def test_no_string_of_the_sites_or_of_privacy_names_a_task_or_a_kind_of_data():
    kinds = {*TASKS.names, "table", "tables", "image", "images", "libsvm", "npz"}
    assert kinds & words_in_strings("'A table.'; task == 'gan' or f'{n} Images'") == {"gan", "images"}
    files = [path for folder in ("sites", "privacy") for path in (PACKAGE / folder).rglob("*.py")]
    named = {path.name: kinds & words_in_strings(path.read_text("utf-8")) for path in files}
    assert "serve.py" in named
    assert {name: words for name, words in named.items() if words} == {}
