"""Tiny pretrained models, in a folder or in a hub cache of the test's own. Their weights and rows are synthetic."""

import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

REVISION = "0123456789" * 4
TOKENS = torch.randint(3, 20, (40, 6), generator=torch.Generator().manual_seed(0))
TEXTS = ({"input_ids": TOKENS}, (TOKENS < 5).any(1).long())


def save_encoder(folder="encoder", seed=0, **settings):
    """A BERT without its pooler, which `from_pretrained` therefore draws anew each time."""
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=32, initializer_range=0.3, **settings)
    torch.manual_seed(seed)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    return folder


def with_lora(input_shape=None, outputs=2, folder="encoder", dtype=torch.float32, reentrant=None):
    import peft
    import transformers

    model = transformers.BertForSequenceClassification.from_pretrained(folder, dtype=dtype)
    if reentrant is not None:
        with warnings.catch_warnings(action="ignore"):  # Newer releases prefer another name.
            model.train().gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS"))


def put_on_hub(monkeypatch, name, weights, config=None):
    """Returns the file of weights in the cache. Nothing can be fetched."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository = Path("hub", f"models--{name.replace('/', '--')}")
    snapshot = repository / "snapshots" / REVISION
    for folder in (repository / "refs", snapshot):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(REVISION)
    (snapshot / "config.json").write_text(json.dumps(config or {}))
    save_file(dict(weights), snapshot / "model.safetensors")
    return snapshot / "model.safetensors"
