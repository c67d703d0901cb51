"""Many runs at once: sweeps, and the reports that compare runs."""
