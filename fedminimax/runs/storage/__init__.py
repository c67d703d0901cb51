"""A run's folder, checkpoints and model files."""
