"""A table as a generator sees it: each cell is one of its column's codes, from which a cell can be written again."""
