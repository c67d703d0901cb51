"""The data and networks of a user's own on which benchmarks/auto_rates.py tries the automatic rate."""

from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale
from torch import Tensor, nn

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "network": ("ftplib", "imaplib", "smtplib", "poplib", "socketserver", "ssl", "ipaddress", "http.client"),
    "numbers": ("statistics", "fractions", "random", "calendar", "_pydecimal", "numbers"),
    "files": ("tarfile", "zipfile", "pathlib", "shutil", "tempfile", "gzip", "posixpath", "mailbox"),
}


def docstrings() -> dict[str, Any]:
    """Return the first sentences of docstrings in Python's own library, labelled by their module's topic."""
    from transformers import AutoTokenizer

    from examples.text_lora import sentences_of

    topic_of = {text: topic for topic, names in TOPICS.items() for name in names for text in sentences_of(name)}
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(list(topic_of), padding="max_length", truncation=True, max_length=16, return_tensors="pt")
    return {"x": dict(tokens), "y": list(topic_of.values())}


def diabetes() -> dict[str, Any]:
    x, y = load_diabetes(return_X_y=True)
    return {"x": scale(x).astype(np.float32), "y": y.astype(np.float32)}


def lora(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    encoder = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=outputs)
    return get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))


class Transformer(nn.Module):
    """It reads an image as a sequence of its rows."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int = 32) -> None:
        super().__init__()
        *_, rows, columns = input_shape
        self.embed, self.places = nn.Linear(columns, width), nn.Parameter(0.1 * torch.randn(rows, width))
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True) for _ in range(2))
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(images.flatten(1, -2)) + self.places).mean(1))
