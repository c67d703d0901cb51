import pytest

from fedminimax.data.dataset import Subgroup
from fedminimax.data.tabular.subgroups import added_up, groups_by_themselves, respelt


@pytest.mark.parametrize(
    ("name", "subgroup"),
    [
        ("north", Subgroup(("north",))),
        ("north\tyes", Subgroup(("north",), "yes")),
        ("sex=F\tage=old\t1", Subgroup(("sex=F", "age=old"), "1")),
        ("\tage=old\t", Subgroup(("", "age=old"), "")),
    ],
)
def test_a_subgroup_has_the_name_that_stored_agreements_have(name, subgroup):
    assert (subgroup.name, Subgroup.named(name)) == (name, subgroup)


def test_sites_that_spell_a_group_or_a_label_in_other_ways_agree():
    agreed = added_up([{"Male\tyes": 30, "F\tno": 20}, {"male\tyes": 10}])
    assert agreed == {"Male\tyes": 40, "F\tno": 20}
    assert respelt(["MALE\tYes", "f\tno", "x\tmaybe"], agreed) == ["Male\tyes", "F\tno", "x\tmaybe"]


def test_a_group_whose_combinations_are_all_rare_is_named_by_itself():
    names = ["F\told\t0", "F\told\t1", "M\told\t0", "F\tyoung\t0"]
    assert groups_by_themselves(names, ["F\tyoung\t0"], fewest_rows=3) == {"\told\t": 0}
