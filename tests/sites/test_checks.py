"""What a study's start shows about the data, and what it settles, with no network in between."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy.stats import lognorm, rankdata

from fedminimax import Config, InputError
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.table_pooling import TablePooling
from fedminimax.sites import agreement as agreed
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.coordinator import planning
from fedminimax.sites.coordinator.client_proxy import instruction
from fedminimax.sites.site import consent
from fedminimax.sites.site.client import SiteClient
from fedminimax.sites.site.consent import Insistence, RefusalError
from fedminimax.sites.summaries import summary_in
from tests.data.tabular.support import patients, read, write


@pytest.fixture
def begin():
    def begin(tables, **settings):
        """The members by name, the agreement, and the coordinator's warnings."""
        config, members = Config(dataset="table-at-sites", **settings), {}
        study, spec, *_ = own_terms = terms.Terms.of(config)
        for name, rows in tables.items():
            own = Config(dataset=write(rows, f"sites/{name}.csv"))
            members[name] = stack.enter_context(
                closing(SiteClient(own, name, X25519PrivateKey.generate(), Path(), Insistence()))
            )
        layouts = {name: agreed.layout_of(each.open(instruction(study=study)).layout) for name, each in members.items()}
        survey = pb.Survey(layout=vars(TablePooling.survey_of(layouts, spec)[1].layout))
        told = {name: each.answer(instruction(survey=survey)).message.summary for name, each in members.items()}
        summaries = {name: summary_in(summary) for name, summary in told.items()}
        draft = pb.Agreement(kind="table", study=study, survey=survey)
        agreement, warnings = planning.with_plan(draft, [], summaries, own_terms)
        for client in members.values():
            client.answer(instruction(plan=agreement.plan))
        return members, agreement, warnings

    with ExitStack() as stack:
        yield begin


@pytest.fixture
def tables():
    return {name: patients(160, seed) for seed, name in enumerate(("east", "north", "west"))}


def test_sites_that_are_alike_hear_nothing_and_take_1_for_positive(begin, tables, capsys):
    for table in tables.values():  # A draw from so long a tail may hold a true outlier, and its quantiles do not.
        table["cost"] = lognorm.ppf(rankdata(table["cost"]) / 161, 1.9, scale=55).round(2)
    members, _, warnings = begin(tables)
    assert (warnings, capsys.readouterr().err) == ([], "")
    assert members["east"].work.task.config.positive == ("1",)


def test_a_yes_beside_a_positive_1_is_refused_before_the_study_begins(begin, tables):
    tables["west"]["ill"] = ["yes" if ill else "0" for ill in tables["west"]["ill"]]
    with pytest.raises(InputError, match="but 'yes' as negative"):
        begin(tables, positive="1")


def test_the_coordinator_names_units_and_sentinels_and_a_site_its_own_giveaway(begin, tables, capsys):
    tables["north"]["weight"] *= 2.2
    tables["west"]["chol"][::4] = 0
    tables["east"]["visits"] = tables["east"]["ill"]
    sentinel, units = begin(tables)[2]
    assert sentinel.startswith("'chol' is 0 in")
    assert " at west, " in sentinel
    assert units.startswith("'weight' is typically")
    assert " at north, " in units
    assert capsys.readouterr().err.count("'visits' alone gives the label 'ill' away") == 1


def test_a_site_says_when_it_lies_far_from_the_pooled_values(begin, tables, capsys):
    tables["north"]["chol"] /= 38.67
    begin(tables, scaling="standard")
    assert capsys.readouterr().err.count("'chol' lies far from its values over all sites") == 1


def test_missing_in_one_column_gives_the_simulations_encoding(begin, tables):
    tables["west"]["chol"][::4] = 0
    members, agreement, warnings = begin(tables, missing="chol=0")
    simulated, west = read("sites", missing="chol=0"), members["west"].work.dataset
    assert not warnings
    spec = DataSpec.of(Config(dataset="sites", missing="chol=0"))
    for encoding in (agreed.schema_of(agreement, spec).encoding, west.encoding):
        assert encoding["columns"] == simulated.encoding["columns"]
        assert encoding["reading"]["missing_in"] == {"chol": ["0"]}
    np.testing.assert_array_equal(west.train.values, simulated.train.values[simulated.train.owners == "west"])


def test_no_new_site_tells_exact_statistics(begin, tables):
    with pytest.raises(RefusalError, match="no further site joins"):
        begin(tables, scaling="exact")


def test_a_study_of_format_1_keeps_its_rarer_label(begin, tables):
    def positive_as_read():
        Path(agreed.FILE).write_bytes(agreed.as_json(agreement))
        return consent.config_for(agreed.read_agreement(Path()).study, Config(), "table").positive

    agreement = begin(tables)[1]
    agreement.format = 1
    assert positive_as_read() == ()
    del agreement.study.settings["scaling"]
    assert positive_as_read() == ("0",)
