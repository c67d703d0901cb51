"""Hugging Face models with LoRA train as in plain PyTorch, and their files hold only what cannot be had again."""

import copy
import shutil
from pathlib import Path

import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from tests.models.pretrained import TEXTS, TOKENS, put_on_hub, save_encoder, with_lora
from tests.support import assert_same_run, build, play

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

STEPS, RATE = 3, 0.5
# One client, whose every batch is all the rows. FedAvg is then gradient descent.
DESCENT = {"dataset": {"train": TEXTS, "test": TEXTS}, "task": "classify", "algorithm": "FedAvg", "partition": "iid"}
DESCENT |= {"clients": 1, "batch_size": len(TOKENS), "rounds": 1, "local_steps": STEPS, "primal_lr": RATE, "ema": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def trained_weights(model):
    return {name: weight.detach().float() for name, weight in model.named_parameters() if weight.requires_grad}


def descended(model):
    model = copy.deepcopy(model).train()
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(input_ids=TOKENS).logits.float(), TEXTS[1]).backward()
        optimiser.step()
    return trained_weights(model)


def loss_of(network):
    with torch.no_grad():
        return nn.functional.cross_entropy(network(input_ids=TOKENS).double(), TEXTS[1]).item()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"reentrant": True}, 1e-4), ({"reentrant": False}, 1e-4), ({"dtype": torch.bfloat16}, 0.1)],
    ids=["plain", "re-entrant checkpoints", "other checkpoints", "bf16 base"],
)
def test_lora_takes_the_steps_of_a_plain_loop_and_the_loaded_model_scores_as_reported(options, tolerance):
    """bf16 has 8 bits, and the plain loop rounds the head to them at each step."""
    model = with_lora(folder=save_encoder(**NO_DROPOUT), **options)
    start, expected = trained_weights(model), descended(model)
    result = train(Config(model=model, **DESCENT))
    for name, actual in trained_weights(result.model).items():
        assert (actual - expected[name]).norm() < tolerance * (expected[name] - start[name]).norm(), name
    assert loss_of(load(result.folder, model=model).network) == pytest.approx(result.metrics[-1]["test_loss"], 1e-5)


def test_a_compiled_model_runs_compiled_and_loads_with_or_without_that():
    def counting(graph, inputs):
        def run(*arguments):
            passes.append(torch.is_grad_enabled())
            return graph(*arguments)

        return run

    passes, x = [], TOKENS / 20
    bare = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    settings = DESCENT | {"dataset": (x, TEXTS[1]), "freeze": "0"}
    plain = train(Config(model=bare, out="plain", **settings)).model
    train(Config(model=torch.compile(bare, backend=counting), out="compiled", **settings))
    assert sum(passes) >= STEPS
    for run, model in (("compiled", bare), ("plain", torch.compile(bare, backend="eager"))):
        torch.testing.assert_close(load(run, model=model).network(x), plain(x))
    torch.testing.assert_close(build(model=bare, init="compiled", **settings).task.model(x), plain(x))


def test_a_compiled_models_file_loads_into_the_bare_one():
    bare, x = nn.Linear(6, 2), TOKENS / 20
    result = train(Config(model=torch.compile(bare, backend="eager"), **DESCENT | {"dataset": (x, TEXTS[1])}))
    torch.testing.assert_close(load(result.folder, model=bare).network(x), result.model(x))


def test_floats_reach_a_bf16_base_under_a_float32_head():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.head = nn.Linear(6, 8).bfloat16().requires_grad_(False), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.base(x).float())

    model, x = Mixed(), TOKENS / 20
    result = train(Config(model=model, **DESCENT | {"dataset": {"train": (x, TEXTS[1]), "test": (x, TEXTS[1])}}))
    loaded, optimiser = load(result.folder, model=model), torch.optim.SGD(model.head.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x.bfloat16()), TEXTS[1]).backward()
        optimiser.step()
    torch.testing.assert_close(loaded.network(x), model(x.bfloat16()))


class Wrapper(nn.Module):
    """It leaves BERT's pooler unused."""

    def __init__(self, trains_encoder=True):
        import transformers

        super().__init__()
        self.encoder, self.head = transformers.BertModel.from_pretrained(save_encoder()), nn.Linear(16, 2)
        self.encoder.requires_grad_(trains_encoder)
        self.encoder.norm = nn.BatchNorm1d(16).requires_grad_(False).eval()

    def forward(self, input_ids):
        return self.head(self.encoder.norm(self.encoder(input_ids).last_hidden_state[:, 0]))


def modes_in_training(model, *kinds):
    parts, modes = build(model=model, **DESCENT), {kind: set() for kind in kinds}
    for layer in parts.task.model.modules():
        if type(layer) in kinds:
            layer.register_forward_hook(lambda layer, *_: modes[type(layer)].add(layer.training))
    play(parts)
    return list(modes.values())


def test_dropout_is_on_as_after_train_and_a_frozen_batch_norm_stays_frozen():
    assert modes_in_training(with_lora(folder=save_encoder()), nn.Dropout) == [{True}]
    assert modes_in_training(Wrapper(), nn.Dropout, nn.BatchNorm1d) == [{True}, {False}]


def test_layers_that_were_put_in_evaluation_mode_stay_in_it():
    assert modes_in_training(Wrapper(trains_encoder=False), nn.Dropout) == [{False}]
    model = with_lora(folder=save_encoder()).train()
    model.base_model.model.dropout.eval()
    assert modes_in_training(model, nn.Dropout) == [{True, False}]


def test_the_file_holds_what_was_trained_or_drawn_and_a_module_made_anew_brings_the_rest():
    result = train(Config(model=with_lora(folder=save_encoder()), out="run", **DESCENT))
    saved = load_file("run/model.safetensors")
    assert trained_weights(result.model).keys() <= saved.keys()
    assert [name for name in saved if ".encoder." in name and "lora_" not in name] == []
    anew = with_lora()  # It has another pooler.
    assert not torch.equal(anew.base_model.model.bert.pooler.dense.weight, result.model.bert.pooler.dense.weight)
    for network in (load("run", model=anew).network, build(model=anew, init="run", **DESCENT).task.model):
        torch.testing.assert_close(network.state_dict(), result.model.state_dict(), rtol=0, atol=0)

    other = with_lora(folder=save_encoder("other", seed=1))
    with pytest.raises(InputError, match="on top of encoder, and the model that is given has another base"):
        load("run", model=other)
    with pytest.raises(InputError, match="another base"):
        build(model=other, init="run", **DESCENT)


@pytest.mark.parametrize("loss", ["edited", "folder gone"])
def test_a_base_that_cannot_be_had_again_is_saved(loss):
    model = with_lora(folder=save_encoder())
    if loss == "edited":
        model.get_input_embeddings().weight.mul_(2)
    else:
        shutil.rmtree("encoder")
    result = train(Config(model=model, out="run", **DESCENT))
    anew = with_lora(folder=save_encoder(seed=int(loss == "folder gone")))
    torch.testing.assert_close(load("run", model=anew).network.state_dict(), result.model.state_dict())


def test_a_function_rebuilds_its_base_to_resume_and_another_base_is_refused():
    save_encoder()
    settings = DESCENT | {"model": with_lora, "eval_every": 1, "local_steps": 1}
    train(Config(**settings | {"rounds": 2}, out="whole"))
    for rounds in (1, 2):
        train(Config(**settings | {"rounds": rounds}, out="resumed"))
    assert_same_run("resumed", "whole")
    assert len(load("resumed").predict({"input_ids": TOKENS})) == len(TOKENS)
    save_encoder(seed=1)
    with pytest.raises(InputError, match="frozen base has other weights"):
        train(Config(**settings | {"rounds": 3}, out="resumed"))


def write_reviews():
    words = [f"word{token}" for token in range(20)]
    texts = [" ".join(words[token] for token in row) for row in TOKENS.tolist()]
    pl.DataFrame({"id": range(1000, 1040), "review": texts, "label": TEXTS[1].tolist()}).write_csv("reviews.csv")
    return words


def test_a_table_of_text_is_sent_to_the_example_of_a_text_encoder_whose_way_works(capsys):
    words = write_reviews()
    assert main(["--dataset", "reviews.csv"]) == 2
    message = capsys.readouterr().err
    assert "examples/text_lora.py" in message
    assert "--categorical" not in message

    table = pl.read_csv("reviews.csv")
    tokens = torch.tensor([list(map(words.index, text.split())) for text in table["review"]])
    rows = ({"input_ids": tokens}, table["label"].to_list())
    model = with_lora(folder=save_encoder(**NO_DROPOUT))
    result = train(Config(model=model, **DESCENT | {"dataset": {"train": rows, "test": rows}, "primal_lr": 0.01}))
    assert result.metrics[-1]["test_loss"] < result.metrics[0]["test_loss"]


def test_a_text_encoder_by_name_is_sent_there_too(monkeypatch, capsys):
    write_reviews()
    put_on_hub(monkeypatch, "someone/encoder", {}, {"model_type": "bert", "architectures": ["BertModel"]})
    Path("more.csv").write_text(pl.read_csv("reviews.csv").with_columns(stars=pl.col("id") % 3).write_csv())
    for table in ("reviews.csv", "more.csv"):
        assert main(["--dataset", table, "--label", "label", "--init", "someone/encoder"]) == 2
        assert "examples/text_lora.py" in capsys.readouterr().err
