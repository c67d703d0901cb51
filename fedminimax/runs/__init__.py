"""What a run leaves behind and shows: its folder, checkpoints, TensorBoard, and the terminal."""
