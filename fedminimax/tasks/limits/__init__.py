"""Limits on a classifier's rates: which there are, how they are counted, and how a model is made to keep them."""
