"""Decoding, resizing, caching and augmenting images."""
