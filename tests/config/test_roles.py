"""A setting's roles must fit what its reader takes, since sites, checkpoints and sweeps rely on them."""

from contextlib import suppress
from pathlib import Path

from fedminimax import InputError
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role


def settings_that_find(file, word):
    """Return the settings whose readers turn `word` into the absolute path of this file, and want it to exist."""
    Path(file).touch()
    found = set()
    for name, setting in SETTINGS.items():
        with suppress(InputError):
            if str(Path(word).absolute()) in str(setting.reader(word)):
                found.add(name)
    return found - {"data_dir", "cache_dir", "out"}  # These folders are made as they are needed.


def test_every_setting_that_takes_code_says_so():
    assert settings_that_find("own.py", "own.py:part") == set(with_role(Role.CODE))


def test_every_setting_that_takes_another_file_names_rows_or_weights():
    assert settings_that_find("own.safetensors", "own.safetensors") == set(with_role(Role.ROWS | Role.WEIGHTS))
