"""What is learnt from training rows: their labels, groups and columns, as sums that add up across sites.

A reader hands its rows to a `Summariser`, which hides what few rows have (`plain`) or adds noise (`noisy`). The
summaries add up by the `Pooling` of their kind of data. For a masked sum they become `entries`, without the parts
that one site alone holds (`shared_summary`).
"""
