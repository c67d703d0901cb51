"""A reader for each kind of data but tables."""
