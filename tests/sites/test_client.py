"""A site against a coordinator that asks for what it should not."""

import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import dp_accounting
import polars as pl
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedminimax import Config, InputError
from fedminimax.config.settings import SETTINGS
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_proxy import instruction
from fedminimax.sites.site import consent
from fedminimax.sites.site.client import SiteClient
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.summaries import summary_in
from fedminimax.sites.wire import MalformedError
from tests.sites.support import write_sites

PRIVATE = {"algorithm": "SCAFFOLD", "dp": "example", "epsilon": 2, "rounds": 4, "local_steps": 2}
PRIVATE |= {"statistics_epsilon": 0.6}


class Site:
    """East, as the only site of its study. Making another is a reboot."""

    open = None

    def __init__(self, settings, changed=None, planned=True, total=0, **flags):
        if Site.open:
            Site.open.close()
        config, own = Config(dataset="table-at-sites", **settings), Config(**{"dataset": "data/east.csv"} | flags)
        self.client = Site.open = SiteClient(
            own, "east", X25519PrivateKey.generate(), Path("state"), consent.Insistence(total_epsilon=total)
        )
        study = terms.study_of(config)
        study.settings.update({name: json.dumps(value) for name, value in (changed or {}).items()})
        self.layout = self.client.answer(instruction(study=study)).message.layout
        draft = pb.Agreement(kind="table", survey=pb.Survey(layout=self.layout))
        self.summary = summary = self.client.answer(instruction(survey=draft.survey)).message.summary
        if planned:
            told = summary_in(summary)
            agreement, _ = planning.with_plan(draft, ["east"], {"east": told}, terms.Terms.of(config))
            self.client.answer(instruction(plan=agreement.plan))
            self.z = self.client.work.components.engine.game.read()[0]

    def train(self, round, shift=0.0, method="train", **ask):
        tensors = {"arguments/start": self.z + shift, "arguments/variate": torch.zeros_like(self.z)}
        self.instruction = instruction(
            tensors, ask=pb.Ask(method=method, round=round, phase="train 1", **{"rate": 0.1} | ask)
        )
        self.answer = self.client.answer(self.instruction)
        return self.answer.tensors["vectors/variate"]

    @property
    def spent(self):
        return self.client.work.accountant.spent()


@pytest.fixture(autouse=True)
def data():
    write_sites()
    yield
    if Site.open:
        Site.open.close()
    Site.open = None


@pytest.mark.parametrize("seed", ["", "known"])
def test_the_same_request_gets_the_same_reply_and_any_other_gets_new_noise_at_a_cost(seed):
    site = Site(PRIVATE | {"privacy_seed": seed})
    first, spent = site.train(0), site.spent
    site = Site(PRIVATE | {"privacy_seed": seed})
    assert torch.equal(site.train(0), first)
    assert site.answer.message.reply.remembers
    assert site.spent == spent > 0
    # With the same noise, the two would differ by about the shift.
    assert (site.train(0, shift=1e-6) - first).norm() > first.norm()
    assert site.spent > spent


def test_a_stored_reply_still_has_the_load_that_steers_the_automatic_rate():
    settings = PRIVATE | {"dp": "client", "statistics_epsilon": 0, "primal_lr": "auto"}
    reports = []
    for _ in range(2):
        site = Site(settings)
        site.train(0)
        reports.append(dict(site.answer.message.reply.reports))
    assert reports[0]
    assert reports[1] == reports[0]


def test_a_site_stops_at_its_own_epsilon_through_reboots_and_longer_studies():
    for shift in range(4):
        site = Site(PRIVATE)
        site.train(0, shift / 100)
    (multiplier,), rows = (
        json.loads(Path("runs/east/privacy.json").read_text())["multipliers"],
        len(site.client.work.dataset.train),
    )
    step = dp_accounting.PoissonSampledDpEvent(32 / rows, dp_accounting.GaussianDpEvent(multiplier))
    statistics = dp_accounting.GaussianDpEvent(dp_accounting.get_sigma_gaussian(0.6, 9e-7))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(statistics)
    assert site.spent == pytest.approx(accountant.compose(step, 8).get_epsilon(9e-7), rel=0.01)
    assert 1.99 < site.spent <= 2
    for settings in (PRIVATE, PRIVATE | {"rounds": 100}):
        with pytest.raises(RefusalError, match="would take it past its 2"):
            Site(settings).train(1)
    longer = PRIVATE | {"rounds": 8, "epsilon": 3}
    with pytest.raises(RefusalError, match="the site joined at 2"):
        Site(longer)
    site = Site(longer, epsilon=3)
    # From one start, replies differ by their noise. A single reply's values would also vary with the field.
    deviation = torch.stack([site.train(round) for round in (1, 2, 3)]).var(0).mean().sqrt()
    # It keeps the noise with which it began: the mean of two steps', each over the batch.
    assert deviation == pytest.approx(multiplier / 32 / math.sqrt(2), rel=0.15)


def test_the_account_that_an_earlier_release_stored_still_counts():
    Path("runs/east").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("format-1") / "privacy.json", "runs/east")
    # It holds two steps, with the noise of a longer study than this one.
    site = Site(PRIVATE | {"rounds": 2, "batch_size": 32, "statistics_epsilon": 0})
    (multiplier,) = json.loads(Path("runs/east/privacy.json").read_text())["multipliers"]
    rate = 32 / len(site.client.work.dataset.train)
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    assert site.spent == pytest.approx(dp_accounting.pld.PLDAccountant().compose(step, 2).get_epsilon(1e-6), rel=0.01)


def test_a_site_spends_its_epsilon_for_statistics_once_through_reboots():
    first, again = (Site(PRIVATE | more, planned=False).summary for more in ({}, {"positive": "no"}))
    assert first == again
    with pytest.raises(RefusalError, match="has spent --statistics-epsilon on other statistics"):
        Site(PRIVATE | {"drop_columns": "age"}, planned=False)


def test_under_client_privacy_a_site_adds_all_the_noise_and_keeps_its_own_account(capsys):
    settings = PRIVATE | {"dp": "client", "statistics_epsilon": 0, "clip": 0.001, "primal_lr": 0.1}
    site = Site(settings)
    assert "for all of the site's rows together" in " ".join(capsys.readouterr().out.split())
    first = site.train(0)
    # Two vectors in each of four rounds act as one Gaussian release with an eighth of the variance.
    multiplier = math.sqrt(8) * dp_accounting.get_sigma_gaussian(2, 1e-6)
    assert site.answer.tensors["vectors/update"].std() == pytest.approx(multiplier * 2 * 0.001, rel=0.1)
    site = Site(settings)
    assert torch.equal(site.train(0), first)
    for round in (1, 2, 3):
        site.train(round)
    assert site.spent == pytest.approx(2, abs=0.01)
    with pytest.raises(RefusalError, match="past its 2"):
        site.train(3, shift=1.0)


def test_a_split_that_parts_a_patient_is_refused_as_in_simulation():
    table = pl.read_csv("data/east.csv")
    table.with_columns(patient=pl.format("P-{}", pl.int_range(pl.len()) // 2)).write_csv("data/east.csv")
    with pytest.raises(InputError, match=r"would part the rows of .* Give --group-column patient"):
        Site({}, planned=False)
    for settings in ({"group_column": "patient"}, {"strict": False}):
        assert sum(label.test for label in Site(settings, planned=False).summary.labels) > 0


def test_a_site_is_shown_the_epsilon_at_which_it_stops(capsys):
    Site(PRIVATE, epsilon=5, planned=False)
    assert "within ε = 5 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({}, {"epsilon": 3}, "insists on --dp example"),
        (PRIVATE | {"dp": "client", "statistics_epsilon": 0}, {"epsilon": 3}, "insists on --dp example"),
        (PRIVATE | {"dp": "client"}, {}, "cannot hide at real sites"),
        (PRIVATE, {"epsilon": 1}, "within --epsilon 1"),
        (PRIVATE | {"delta": 0.1}, {"epsilon": 3}, "--delta 1e-06"),
        (PRIVATE | {"privacy_seed": "known"}, {"epsilon": 3}, "no --privacy-seed"),
        (PRIVATE | {"statistics_epsilon": 0}, {"epsilon": 3}, "asks for exact statistics"),
        ({"fewest_rows": 2}, {}, "names none of fewer than 5"),
        ({"label": "patient"}, {}, "holds no classes at this site"),
        ({"label": "patient"}, {"label": "sick"}, "insists on another"),
        ({"byzantine": 1}, {}, "simulates attackers"),
    ],
)
def test_a_study_against_the_sites_terms_is_refused(settings, flags, message):
    with pytest.raises(RefusalError, match=message):
        Site(settings, **flags)


@pytest.mark.parametrize("part", ["model", "task", "algorithm"])
@pytest.mark.parametrize("code", ["trap.py:Trap", "trap:Trap"])
def test_code_that_only_the_coordinator_names_is_not_run(part, code):
    Path("trap.py").write_text("open('sprung', 'w').close()")
    with pytest.raises(RefusalError, match=f"give it to join as --{part}"):
        Site({}, changed={part: code})
    assert not Path("sprung").exists()


def test_the_coordinator_cannot_name_a_file_nor_have_a_row_taken_for_the_header():
    with pytest.raises(RefusalError, match="takes no setting 'test_data'"):
        Site({}, changed={"test_data": "data/west.csv"})
    assert Site({"header": 2, "delimiter": "space"}).layout.names == ["patient", "age", "dose", "ward", "ill"]


def test_a_study_cannot_have_a_site_open_a_path_or_fetch_weights():
    def is_path(name):
        with suppress(InputError):
            return SETTINGS[name].reader("data/w.safetensors") == str(Path("data/w.safetensors").absolute())

    Path("data/w.safetensors").touch()
    assert list(filter(is_path, terms.SHARED)) == ["init"]
    for changed in ({"init": "data/w.safetensors"}, {"init": "timm/some.net"}, {"model": "timm/some.net"}):
        with pytest.raises(RefusalError, match=f"give it to join as --{next(iter(changed))}"):
            Site({}, changed=changed)


@pytest.mark.parametrize("method", ["round", "__init__", "of", "local_steps", "nothing"])
def test_only_client_methods_are_called(method):
    with pytest.raises(MalformedError, match="no client method"):
        Site({"algorithm": "SCAFFOLD"}).train(0, method=method)


def test_a_site_that_has_begun_takes_no_other_settings_or_rows():
    Site({})
    with pytest.raises(RefusalError, match="belongs to a study with other settings"):
        Site({"validation_share": 0.11})
    lines = Path("data/east.csv").read_text().splitlines()
    Path("fewer.csv").write_text("\n".join(lines[:-1]))
    # Before the summary leaves, whose difference from the first would be the missing row.
    with pytest.raises(InputError, match="rows have changed"):
        Site({}, dataset="fewer.csv", planned=False)


def test_a_site_that_has_not_begun_tells_no_second_summary_unless_it_is_started_again():
    site = Site({}, planned=False)

    def ask_again(**settings):
        site.client.answer(instruction(study=terms.study_of(Config(dataset="table-at-sites", **settings))))
        site.client.answer(instruction(survey=pb.Survey(layout=site.layout)))

    ask_again(positive="yes", primal_lr=0.01)
    for settings in ({"validation_share": 0.3}, {"label": "ward"}):
        with pytest.raises(RefusalError, match="other statistics than the site has told"):
            ask_again(**settings)
    Site({"validation_share": 0.3})


def test_a_site_starts_from_the_state_that_is_named_and_says_if_it_is_gone():
    site = Site({"algorithm": "SCAFFOLD"})
    blank, first = site.train(0), site.instruction.message.number
    after = site.train(1, state=first)
    site = Site({"algorithm": "SCAFFOLD"})
    assert torch.equal(site.train(1, state=first), after)
    assert not torch.equal(site.train(1, kept_states=[first]), after)
    assert torch.equal(site.train(0), blank)
    site.train(1, state=first)
    assert site.answer.message.reply.forgot


def test_the_datas_account_lasts_across_folders_and_copies_of_the_file():
    site = Site(PRIVATE)
    for round in range(4):
        site.train(round)
    shutil.copy("data/east.csv", "copy.csv")
    for dataset in ("data/east.csv", "copy.csv"):
        with pytest.raises(RefusalError, match=r"has spent ε = 2 in other studies.*--total-epsilon 4"):
            Site(PRIVATE, out="again", dataset=dataset)
    assert Site(PRIVATE, out="other rows", dataset="data/north.csv").train(0).isfinite().all()
    assert Site(PRIVATE, out="again", total=4).train(0).isfinite().all()
