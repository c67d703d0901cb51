"""Many runs from one file: `grids` reads it, `plan` makes its trials, and `workers` train them side by side."""
