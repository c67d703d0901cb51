"""What a run leaves behind and shows: its folder, TensorBoard, and the terminal."""

from fedminimax.runs.recorder import Recorder, open_recorder
from fedminimax.runs.stopwatch import Stopwatch

__all__ = ["Recorder", "Stopwatch", "open_recorder"]
