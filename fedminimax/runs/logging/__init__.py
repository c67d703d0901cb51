"""What a run shows: CSV files, TensorBoard and the terminal."""
