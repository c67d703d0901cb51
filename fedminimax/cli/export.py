"""`fedminimax export`."""

from pathlib import Path

from fedminimax.cli.flags import Parser
from fedminimax.config import values
from fedminimax.config.declaration import read_flag

DESCRIPTION = "Write a trained classifier or generator, with its preprocessing, as one ONNX file."


def run(words: list[str]) -> None:
    flags = Parser("export RUN [--out model.onnx]", DESCRIPTION)
    flags.add_argument("run", metavar="RUN", help="the run's folder, or a model file in it")
    flags.add_argument("--out", default="model.onnx", metavar="PATH", help="the file to write [model.onnx]")
    parsed = flags.parse(words)
    run, out = Path(values.path(parsed["run"])), Path(read_flag("out", values.path, parsed["out"]))

    import torch

    from fedminimax.inference.onnx.exporting import export
    from fedminimax.runs.logging.progress import warn
    from fedminimax.runs.storage.saved import open_model

    exported = export(open_model(run, torch.device("cpu")), out)
    for warning in exported.warnings:
        warn(warning)
    print(f"Wrote {out} ({out.stat().st_size / 1000:,.0f} kB)")
    for title, signatures in (("inputs", exported.inputs), ("outputs", exported.outputs)):
        print(title, *signatures, sep="\n  ")
    print(f"On made-up inputs, onnxruntime is within {exported.gap:.1g} of PyTorch.")
