"""Tables and LIBSVM files: from a file as people save it to a network's inputs.

A file becomes text cells (`files`), cells become numbers, dates and categories (`features`), the training rows give
summaries (`data.summaries`), and those give the `encoding` that is saved with the model.
"""
