"""The roles that a setting can declare. Code that treats some settings specially asks for them by their role."""

from enum import Flag, auto


class Role(Flag):
    NONE = 0

    # It may name the user's own code.
    CODE = auto()
    # That code takes part in the rounds, so a run does not go on once it has been edited.
    TRAINS = auto()
    # It names the file or folder that holds rows.
    ROWS = auto()
    # It names trained weights.
    WEIGHTS = auto()
    # It names columns, which are found whatever their case, spaces and underscores.
    COLUMNS = auto()
    # It names labels or other words in the data, whose readers ignore case.
    WORDS = auto()
    # It is any other list whose order means nothing.
    UNORDERED = auto()

    # It says how a table is written. A site gives its own, as does a command that reads new rows for a finished run.
    READING = auto()
    # It says where listed images are and how to decode them. A command that reads new rows takes it too.
    IMAGES = auto()
    # Every task that trains networks on a dataset uses it.
    LEARNING = auto()
    # A stored network is rebuilt from it.
    NETWORK = auto()
    # A run that starts from another, by --init, takes it from that one.
    LENT = auto()

    # It has no flag, since only --recipe or a stored run sets it.
    NO_FLAG = auto()
    # It is no part of what it takes to repeat a run.
    NEVER_STORED = auto()
    # A run stores it only if it is not zero or empty.
    STORED_IF_SET = auto()
    # A resumed run may change it, but then has other results.
    DECIDES = auto()

    # It does not travel from a coordinator to its sites, although a resumed run may not change it.
    LOCAL = auto()
    # It travels to the sites, although a resumed study may change it.
    EXTENSIBLE = auto()
    # A site's own value wins over the study's.
    SITES_OWN = auto()
    # The summary of a site's rows depends on it.
    SUMMARISED = auto()

    # It says what a test figure measures, so one figure cannot rank runs that differ in it.
    YARDSTICK = auto()
    # Validation cannot choose it, since it changes the problem or the rows that validate.
    NEVER_TUNED = auto()
