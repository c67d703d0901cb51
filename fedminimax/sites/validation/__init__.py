"""What both ends of a validation work out alike: its terms, the slices of the rows, and the sums that a site tells.

A validation takes two sums. In the first, the sites name their subgroups and periods. In the second, they add up the
statistics of a frozen model on all their rows, and on each of the slices that the coordinator has chosen from those.
"""
