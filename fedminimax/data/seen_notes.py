"""What `--init` and `evaluate` tell the user of rows and groups that a model has seen."""

from fedminimax.utils.text import counted

GUESSED_GROUPS = (
    "--init has learnt from rows with these values, and it cannot be told of which groups. So the test rows may be "
    "few, and some may have been trained on. Give the rows in their earlier order."
)
BY_NAME_ALONE = (
    " The groups are known by their names alone. If these are others with the same names, put a prefix before each."
)


def learnt_from(model: str, count: int, rows: str, is_guessed: bool, by_group: bool = False) -> str:
    if by_group:
        return f"{model} has learnt from the groups of {count:,} of {rows}"
    if is_guessed:
        return f"{model} has learnt from rows with the values of {count:,} of {rows}"
    return f"{model} has learnt from {count:,} of {rows}"


def later_rows_stay(model: str, count: int, rows: str) -> str:
    return (
        f"{model} has learnt from other rows of the groups of {count:,} of {rows}. They stay, since the run's own "
        "split parts groups, so the figures may flatter the model on new groups."
    )


def namesakes_of(model: str, count: int, noun: str) -> str:
    return (
        f"the groups of {counted(count, noun)} are named like groups that {model} has learnt from. Their inputs are "
        "not alike, so they count as other groups."
    )


def doubt_about(model: str, count: int, noun: str) -> str:
    return (
        f"{model} has learnt from rows with the values of {counted(count, noun)} that the figures include. Chance "
        "explains as many, so it cannot be told whether any is the same row."
    )
