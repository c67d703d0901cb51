"""From settings to a finished run: building it, launching it, its loop over rounds, folds and baselines."""
