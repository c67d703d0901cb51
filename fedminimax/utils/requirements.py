"""Refusing a dependency outside the range that the package declares, before it fails in some way of its own."""

import functools
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from fedminimax.errors import InputError

PACKAGE = "fedminimax"


@functools.cache
def check_versions(extra: str = "") -> None:
    """Check the packages that an extra adds, or else those of a plain installation.

    One that is missing is left to the code that needs it, since many runs do not.
    """
    faults = [fault for requirement in _requirements_of(extra) if (fault := _fault_of(requirement))]
    if faults:
        # Through the package, pip chooses releases that also suit the other dependencies.
        wanted = f"{PACKAGE}[{extra}]" if extra else PACKAGE
        raise InputError(f'{PACKAGE} needs {"; and ".join(faults)}. Run: {sys.executable} -m pip install "{wanted}"')


def _requirements_of(extra: str) -> list[Requirement]:
    try:
        declared = [Requirement(line) for line in metadata.requires(PACKAGE) or ()]
    except metadata.PackageNotFoundError:  # It runs from a checkout that was never installed.
        return []
    if not extra:
        return [each for each in declared if not each.marker]
    return [each for each in declared if each.marker and each.marker.evaluate({"extra": extra})]


def _fault_of(requirement: Requirement) -> str:
    try:
        installed = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return ""
    # A vendor's build, such as torch 2.11.0a0+nv, counts as the release that it is named for.
    if Version(installed).base_version in requirement.specifier:
        return ""
    return f"{requirement.name}{requirement.specifier}, and {installed} is installed"
