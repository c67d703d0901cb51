import pytest

from fedminimax import Config, InputError
from fedminimax.federation import compatibility
from fedminimax.federation.capabilities import Capability, Feature
from scripts.reference import combinations_table

MASKS = Feature("masks", rules_out=[Capability.SINGLE_REPLIES])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": "median"}, "Give --aggregator mean"),
        ({"byzantine": 1}, "--byzantine forges single replies"),
        ({"max_delay": 2}, "--max-delay takes single replies"),
        ({"study": True}, "Give --study false"),
    ],
)
def test_a_new_feature_is_refused_beside_all_that_need_what_it_rules_out(settings, message):
    compatibility.check(Config(**settings))
    compatibility.check(Config(), MASKS)
    with pytest.raises(InputError, match=message):
        compatibility.check(Config(**settings), MASKS)


def rows_of_the_table():
    lines = combinations_table().splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_table_has_no_empty_or_repeated_row(monkeypatch):
    twice = [Feature("`--new`", needs={need: ""}) for need in (Capability.SIMULATION, Capability.PLAIN_STEPS)]
    monkeypatch.setattr(compatibility, "OF_SETTINGS", (*compatibility.OF_SETTINGS, *twice, Feature("`--harmless`")))
    rows = rows_of_the_table()
    names = [name for name, _, _ in rows]
    assert len(set(names)) == len(names)
    assert all(required or refused for _, required, refused in rows)
    assert ["`--new`", "", "real sites; `--optimiser adam`"] in rows


def test_the_table_tells_each_refusal_from_both_sides():
    table = {name: (required, refused.split("; ")) for name, required, refused in rows_of_the_table()}
    assert table["`--filter`"][0] == "`--max-delay`"
    assert {"a robust `--aggregator`", "`--dp example`", "`--dp client`"} <= set(table["`--algorithm DRFA`"][1])
    assert {"`--byzantine`", "`--max-delay`"} <= set(table["real sites"][1])
    assert "`--dp client`" not in table["real sites"][1]
    assert "real sites" in table["`--byzantine`"][1]
    assert "real sites" not in table["`--dp example`"][1]
