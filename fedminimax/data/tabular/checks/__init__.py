"""Checks for data that reads well and still misleads. Each returns warnings, and none changes what the model gets."""
