"""What each kind of entry in `entries.py` says of a site's rows, in the words of its consent screen.

Without masks, a summary travels as a message that holds the same.
"""

from dataclasses import dataclass

from fedminimax.data.needs import RowNeeds
from fedminimax.data.summaries.columns import FEWEST_SUMMED

# The kinds of entries that a site may send, with what they say.
Description = tuple[set[str], str]


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What decides which kinds of entries a summary has."""

    needs: RowNeeds
    has_columns: bool
    # Whether every site has the same columns. Otherwise a site names only those that it has.
    has_fixed_columns: bool
    # Whether arrays or images are summarised for their scale.
    fits_scale: bool
    may_have_several_labels: bool
    scaling: str
    fewest_rows: int
    has_masks: bool

    @property
    def is_a_generators_table(self) -> bool:
        return self.needs.generates and self.has_columns


def of_plain(asked: Asked) -> list[Description]:
    return [*_columns(asked), *_labels(asked), *_groups(asked), *_shares(asked)]


def of_noisy(asked: Asked) -> list[Description]:
    needs, histogram, with_noise = asked.needs, {"slot", "variance"}, "with noise, within the same ε,"
    if asked.is_a_generators_table:
        said = [({"label", "place"}, "the size of each split")]
    elif needs.label == "number":
        said = [({"label", "place"}, "the size of each split"), (histogram, f"{with_noise} a histogram of each target")]
    else:
        told = f"the labels that {asked.fewest_rows} or more rows have or that --positive gives"
        said = [
            ({"place"}, f"the names of {told}, and the size of each split"),
            ({"label"}, f"{with_noise} each label's share"),
        ]
    if asked.is_a_generators_table:
        common = "its common cells as they are spelt, and its common units and notations"
        said.append(({"word", *histogram}, f"{with_noise} a histogram of each column, {common}"))
    elif asked.has_columns and asked.has_fixed_columns:
        said.append(
            ({"word", *histogram}, "with noise, a histogram of each column, and its common categories and units")
        )
    elif asked.has_columns:
        said.append(
            (histogram, "with noise, the features that are too common to be one row's, and a histogram of each")
        )
    if columns := needs.protected_columns or needs.subgroup_column:
        groups = f"with noise, the groups of {columns.flag} that are too common to be one row's, counted"
        said.append(({"group"}, groups))
        by_label = " for each label" * bool(needs.protected_columns)
        said.append(({"sketch"}, f"with noise, sums that count the rows of any group that is named{by_label}"))
    return said + _shares(asked)


def _columns(asked: Asked) -> list[Description]:
    if not (asked.has_columns or asked.fits_scale):
        return []
    fewest = asked.fewest_rows
    if asked.scaling == "robust" or asked.is_a_generators_table:
        kinds = {"bin", "value"}
        numbers = (
            f"a histogram (the count, mean and deviation of bins of {fewest} or more rows, some of which are one "
            f"repeated value{'; of dates and times, also whether they have times of day' * asked.has_columns})"
        )
    else:
        kinds = {"moments"}
        numbers = f"the mean and deviation (of {FEWEST_SUMMED if asked.scaling == 'exact' else fewest} or more values)"
    if asked.fits_scale:
        columns = "each input of a flat row, or else of the rows' own means and deviations in each channel"
        what = "any points or signals" if asked.needs.generates else "the inputs"
        return [({"rows", "kind", *kinds}, f"to scale {what}, of {columns}, {numbers}")]
    if not asked.has_fixed_columns:
        return [
            ({"rows", "kind"}, f"the features that {fewest} or more training rows have"),
            (kinds, f"of each, {numbers}"),
        ]
    words = "categories"
    if asked.is_a_generators_table:
        words = "categories, spellings and notations"
        numbers += f", with the values that {fewest} or more rows share and round bounds on all but the outermost"
    return [
        ({"rows", "kind"}, "each column's kind, its unit and its missing training cells"),
        (kinds, f"of numbers, {numbers}"),
        ({"word"}, f"the {words} that {fewest} or more rows have, counted"),
    ]


def _labels(asked: Asked) -> list[Description]:
    enough = f"{asked.fewest_rows} or more rows"
    if asked.is_a_generators_table:
        return [({"label", "place"}, "the size of each split")]
    if asked.needs.label == "number":
        target = f"a histogram of each target (the count, mean and deviation of bins of {enough})"
        if asked.has_masks:
            target = "each target's mean and deviation"
        return [({"label", "place"}, "the size of each split"), ({"rows", "kind", "bin", "value", "moments"}, target)]
    said = [({"label", "place"}, "the labels, with their counts in each split")]
    if asked.may_have_several_labels:
        said.append(({"label"}, f"of several labels, each one's positives and negatives where they are {enough}"))
    return said


def _groups(asked: Asked) -> list[Description]:
    enough = f"{asked.fewest_rows} or more rows"
    if columns := asked.needs.protected_columns:
        counted = f"each label's rows in each combination of them, where they have {enough}"
        return [({"group"}, f"the groups of {columns.flag}, and {counted}")]
    if columns := asked.needs.subgroup_column:
        return [({"group"}, f"the values of {columns.typed} that {enough} have, counted")]
    return []


def _shares(asked: Asked) -> list[Description]:
    if not (asked.has_masks and asked.needs.mean_class_shares):
        return []
    return [({"share"}, "where the sites differ in size, each label's share of a secret resample")]
