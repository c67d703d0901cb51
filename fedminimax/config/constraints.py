"""The kinds of limit that --constraint names, and the rates that each is about."""

BUDGET = "false_positive_rate"
# Each kind of rate, and the sides of the label that it is taken over.
SIDES = {"true_positive_rate": (True,), "false_positive_rate": (False,), "positive_rate": (False, True)}
KINDS_OF_CONSTRAINT = {
    "equal_opportunity": ("true_positive_rate",),
    "equalised_odds": ("true_positive_rate", "false_positive_rate"),
    "demographic_parity": ("positive_rate",),
    BUDGET: (),
}
# A group's rate over fewer training rows is mostly chance, and is left free.
FEWEST_ROWS = 20


def in_words(name: str) -> str:
    return name.replace("_", " ").replace("e positive", "e-positive")
