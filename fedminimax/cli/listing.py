"""`fedminimax list`."""

from fedminimax.cli.flags import Parser
from fedminimax.config import catalog, recipes
from fedminimax.config.values import one_of


def run(words: list[str]) -> None:
    catalogs: tuple[catalog.Catalog, ...]
    catalogs = (catalog.ALGORITHMS, catalog.TASKS, catalog.DATASETS, catalog.ALL_MODELS, catalog.PARTITIONS)
    catalogs += (catalog.AGGREGATORS, catalog.PRE_AGGREGATORS, catalog.ATTACKS)
    sections = {f"{each.kind}s": {entry.name: entry.summary for entry in each.entries} for each in catalogs}
    sections["recipes"] = {recipe.name: recipe.summary for recipe in recipes.all_recipes()}

    flags = Parser("list [KIND]", "The built-in parts, a line each.")
    flags.add_argument("kind", nargs="?", metavar="KIND", help=f"only one of: {', '.join(sections)}")
    kind = flags.parse(words).get("kind")
    for title in [one_of(*sections)(kind)] if kind else sections:
        print(title)
        for name, summary in sections[title].items():
            print(f"  {name:<26} {summary}")
