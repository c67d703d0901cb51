"""A Hugging Face text encoder with LoRA, under CODASCA: python examples/text_lora.py

It needs `pip install transformers peft`. The text is the first sentences of the docstrings in Python's own library,
and those of its networking modules are positive. Each client holds one module, so it sees only one class.
"""

import importlib
import inspect

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fedminimax import Config, Result, train

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NETWORKING = ("ftplib", "imaplib", "smtplib")
OTHERS = ("calendar", "configparser", "difflib", "inspect", "logging", "pathlib", "statistics", "tarfile", "threading")


def sentences_of(name: str) -> list[str]:
    own = [each for each in vars(importlib.import_module(name)).values() if callable(each)]
    own = [each for each in own if str(getattr(each, "__module__", "")).startswith(name)]
    methods = [method for each in own if inspect.isclass(each) for method in vars(each).values()]
    texts = (each.__doc__ or "" for each in own + methods if inspect.isfunction(each) or inspect.isclass(each))
    return sorted({" ".join(text.split()).partition(". ")[0] for text in texts} - {""})


def clients() -> dict[str, tuple[dict[str, torch.Tensor], torch.Tensor]]:
    tokenizer, rows = AutoTokenizer.from_pretrained(ENCODER), {}
    for name in NETWORKING + OTHERS:
        texts = sentences_of(name)
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=16, return_tensors="pt")
        rows[name] = (dict(tokens), torch.full((len(texts),), int(name in NETWORKING)))
    return rows


def with_adapters() -> nn.Module:
    """Only the adapters and the head are trained, so only those travel."""
    torch.manual_seed(0)
    encoder = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=1)
    return get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))


def main(**settings: object) -> Result:
    steps = {"algorithm": "CODASCA", "rounds": 20, "local_steps": 2, "batch_size": 8, "eval_every": 5}
    return train(Config(dataset=clients(), model=with_adapters(), **steps | settings))


if __name__ == "__main__":
    main()
