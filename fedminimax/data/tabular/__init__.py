"""Tables and LIBSVM files: from a file as people save it to a network's inputs.

A file becomes text cells (`files`), cells become numbers, dates and categories (`features`), the training rows give
`summaries`, and those give the `encoding` that is saved with the model.
"""

from fedminimax.data.tabular.libsvm import read_libsvm
from fedminimax.data.tabular.new_rows import encode_file
from fedminimax.data.tabular.training import read_table

__all__ = ["encode_file", "read_libsvm", "read_table"]
