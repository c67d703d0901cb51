"""Patients whose rows a random split would part, so that the model is tested on people whom it has seen."""

import re
from collections.abc import Sequence

import polars as pl

from fedminimax.data.dataset import Indices
from fedminimax.data.splitting import Names
from fedminimax.data.tabular.features import FEW_VALUES
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.listed_images import PERSON_IN_PATH
from fedminimax.data.tabular.splits import UNUSED, spanning
from fedminimax.data.tabular.words import categories, name_key
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted, quoted

# Not customers or accounts, whose later rows a model is often meant to score.
PATIENT = re.compile(r"(patient|subject|participant)-?(id|code|no|nbr|number)?|mrn")


def check_patients(rows: Rows, names: Sequence[str], image: str, owners: Names, roles: Indices) -> None:
    """Refuse a split that parts the patients of one of these columns, or those in the paths of `image`."""
    for name in (name for name in names if PATIENT.fullmatch(name_key(name))):
        patients = categories(rows.known(name), rows.reading.missing)
        # With few values, a column such as `subject` may well hold categories.
        if patients.n_unique() > FEW_VALUES and (count := _parted(patients, owners, roles)):
            raise _refusal(f"of {quoted(name)}", count, f"Give --group-column {as_typed(name)}")
    if image:
        patients = rows.text(image).str.extract(PERSON_IN_PATH)
        if patients.drop_nulls().n_unique() > 1 and (count := _parted(patients, owners, roles)):
            fix = "Put the patient into a column, and give it as --group-column"
            raise _refusal(f"whom the paths name, as in {quoted(patients.drop_nulls()[0])}", count, fix)


def _parted(patients: pl.Series, owners: Names, roles: Indices) -> int:
    if owners is not None:  # Each site may number its patients from 1.
        patients = pl.Series(owners).cast(pl.String) + "/" + patients
    return spanning(patients.filter(roles != UNUSED), roles[roles != UNUSED])


def _refusal(which: str, count: int, fix: str) -> InputError:
    return InputError(
        f"the split would part the rows of {counted(count, 'patient')} {which}, and so test the model on people whom "
        f"it has seen. {fix}. If that is meant, give --strict false."
    )
