"""Which recipe wins follows from its layer and its conditions, and never from its place or its name."""

import itertools

from fedminimax.config.catalog import ALGORITHMS, is_hub_name
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.recipes import Recipe, all_recipes


def conditions(recipe):
    """Return the recipe's conditions, with those that they imply."""
    implied = {}
    if "dataset" in recipe.when:
        implied["data"] = list(map(kind_of, recipe.when["dataset"]))
    if "model" in recipe.when:
        implied["timm"] = list(map(is_hub_name, recipe.when["model"]))
    return implied | recipe.when


def contested(first, second):
    """Return the settings to which both recipes give different values in some run."""
    one, other = conditions(first), conditions(second)
    if any(set(one[name]).isdisjoint(other[name]) for name in one.keys() & other.keys()):
        return set()
    names = set()
    for algorithm in ALGORITHMS.names:
        ours, theirs = (each.settings | each.by_algorithm.get(algorithm, {}) for each in (first, second))
        names |= {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    return names


def unsettled(recipes):
    """Return the pairs in one layer that disagree, although neither is a narrower case of the other."""
    return [
        (first.name, second.name, contested(first, second))
        for first, second in itertools.combinations(sorted(recipes, key=lambda recipe: recipe.rank), 2)
        if first.layer == second.layer and contested(first, second) and not first.when.keys() < second.when.keys()
    ]


def test_recipes_of_one_layer_disagree_only_where_one_is_a_case_of_the_other():
    assert unsettled(all_recipes()) == []


def test_a_recipe_that_would_depend_on_its_place_is_found():
    rival = Recipe("rival", "tasks", "", {"dp": ["client"]}, {"loss": "huber"}, {})
    assert ("regress", "rival", {"loss"}) in unsettled([*all_recipes(), rival])


def test_recipes_have_names_of_their_own():
    assert len({recipe.name for recipe in all_recipes()}) == len(all_recipes())
