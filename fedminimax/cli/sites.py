"""`fedminimax invite`, `serve` and `join`."""

import re
import shlex
from dataclasses import replace
from functools import partial

from fedminimax.cli.flags import ADDING_UP, Parser, config_from, metavar, path
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role
from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError, flag
from fedminimax.utils.files import usual_state_dir

INVITE = """\
Make an invitation for each site, and the first time also the federation's certificates.
An invitation is a token for one use: send it by a way that you trust. The site makes its own keys."""
SERVE = """\
Coordinate training across the invited sites. It takes the flags of training, without the data,
and writes the usual run folder. The same command with the same --out resumes.
With --validate, the sites score all their rows with a finished model, and the folder gets the files of `evaluate`."""
JOIN = """\
Take part in a study with rows that stay here. The coordinator gives the settings; the flags below
say how this site's file is written, and what the site allows. The same command resumes."""

JOIN_FLAGS = {
    "dataset": "this site's table, LIBSVM file, .npz, folder of images or CAN log",
    "test_data": "a table of test rows, instead of holding a fifth out",
    "image_root": "where the paths of the images that its table lists start [the table's folder]",
    "out": "the site's folder [runs/NAME]",
    "label": "refuse a study whose --label is another",
    "drop_columns": "columns that are not read, and whose names are not told",
    "fewest_rows": "refuse a study that asks for statistics of fewer rows [5]",
    "epsilon": "insist on --dp example, and never spend more than this",
    "statistics_epsilon": "with --epsilon, 0 allows a study that takes exact statistics and scores",
    "delta": "with --epsilon, the largest δ to accept [1e-06]",
    "secure_aggregation": "true refuses a study without masks",
    "model": "the site's own copy of the study's model, as file.py:name",
    "task": "likewise, of its task",
    "algorithm": "likewise, of its algorithm",
    "aggregator": "likewise, of its aggregator",
    "compress": "likewise, of its compressor",
    "metrics": "likewise, of its added metrics",
    "init": "the site's folder from the study that this one builds on, if it is not found",
    "feature_network": "the timm/NAME that the study scores a GAN with, to allow its download",
    "baselines": "false skips training alone at the end [true]",
}


def invite(words: list[str]) -> None:
    flags = _parser("invite NAME… [--address HOST:PORT]", INVITE)
    flags.add("names", "NAME", "the sites' names", list, [], nargs="*")
    flags.add("--address", "HOST:PORT", "where sites reach the coordinator [127.0.0.1:7433]")
    flags.add("--revoke", "NAME", "shut these sites out, also from a running study", list, nargs="*")
    own, _ = flags.read(words)
    names, revoked = own.names, own.revoke
    if revoked == []:  # As in `invite va --revoke`.
        names, revoked = [], names
    if not (names or revoked):
        raise InputError("name the sites, as in `fedminimax invite north south`.")

    from fedminimax.sites.invitations import Address, Federation

    federation = (Federation.read if revoked else Federation.read_or_found)(own.federation)
    if own.address is not None:
        federation.address = read_flag("address", Address.read, own.address)
    if revoked:
        federation.revoke(revoked)
        print(f"Revoked {', '.join(revoked)}.")
    if names:
        files = federation.invite(names)
        print(*(f"Wrote {file}" for file in files), sep="\n")
        print(f"Send each to its site alone. It connects to {federation.address} with:")
        print(f"  fedminimax join {shlex.quote(files[0].name)} --dataset FILE")


def serve(words: list[str]) -> None:
    flags = _parser("serve [FLAGS]", SERVE)
    flags.add("--listen", "HOST:PORT", "0.0.0.0 lets other machines in [127.0.0.1, invited port]")
    flags.add("--quorum", "N", "replies with which a round may go on", _quorum, "all")
    flags.add("--deadline", "TIME", "how long each phase waits for the rest", values.duration, "5m")
    flags.add("--join-time", "TIME", "how long the start waits for the rest [--deadline]", values.duration)
    flags.add("--validate", "RUN", "train nothing, and judge this model on all the rows of the sites", path)
    flags.add("--by", "COLUMN", "with --validate, the columns of the subgroups, as in sex,age:40:60")
    flags.add("--specificity", "SHARE", "with --validate, at which to give the sensitivity [0.9]", values.share)
    flags.add("--resamples", "N", "with --validate, of the bootstrap [2000]", values.whole(100, 100_000))
    flags.add_settings(SETTINGS)
    own, given = flags.read(words)
    for name in with_role(Role.ROWS):
        if name in given:
            raise InputError(f"the coordinator holds no rows. Leave {flag(name)} out: each site gives its own to join.")
    if "recode" in given:
        raise InputError("--recode is for one site's spellings. Leave it out, and give it to that site's join.")
    for name in ("by", "specificity", "resamples"):
        if getattr(own, name) is not None and not own.validate:
            raise InputError(f"{flag(name)} is for a validation. Give --validate RUN, or leave it out.")
    _check_one_process("serve")
    join_time = own.deadline if own.join_time is None else own.join_time
    # A simulation's config.toml names its data, which is not here.
    config = config_from(given | {"dataset": "table-at-sites", "test_data": None, "baselines": None, "recode": None})

    from fedminimax.sites.invitations import Address, Federation

    federation = Federation.read(own.federation)
    address = read_flag("listen", partial(Address.read, port=federation.address.port), own.listen or "127.0.0.1")

    from fedminimax.sites.coordinator import serve as serving
    from fedminimax.sites.coordinator import validating
    from fedminimax.sites.coordinator.client_manager import Rules

    rules = Rules(own.quorum, own.deadline, join_time, own.join_time is not None)
    if own.validate:
        specificity = 0.9 if own.specificity is None else own.specificity
        request = validating.Request(own.validate, own.by or "", specificity, own.resamples or 2000)
        validating.validate(config, request, federation, address, rules)
    else:
        serving.serve(config, federation, address, rules)


def join(words: list[str]) -> None:
    flags = Parser("join INVITATION --dataset FILE", JOIN)
    flags.add("invitation", "INVITATION", "the file that the coordinator sent", path)
    flags.add("--address", "HOST:PORT", "the coordinator's, if the invitation's is out of date")
    flags.add_switch("--dry-run", "check the link, the releases and the data, and show what would leave")
    flags.add("--roster", "FINGERPRINT", "refuse any other sites or keys than this stands for", _fingerprint)
    flags.add("--fewest-sites", "N", "refuse a sum over fewer sites [3]", values.whole(3))
    flags.add_switch("--share-figures", "under masks, let the coordinator see this site's own scores")
    flags.add(
        "--total-epsilon", "NUMBER", "the most that this data spends in all studies [one's ε]", values.positive_number
    )
    flags.add("--state-dir", "DIR", "for the site's keys and its data's ε [~/.local/state/fedminimax]", path)
    for name, help in JOIN_FLAGS.items():
        flags.add_argument(
            flag(name), metavar=metavar(name), help=help, action="append" if name in ADDING_UP else "store"
        )
    flags.add_settings([name for name in with_role(Role.READING | Role.SITES_OWN) if name not in JOIN_FLAGS])
    arguments, given = flags.read(words)
    _check_one_process("join")
    own = config_from(given)
    if "dataset" not in own.given:
        raise InputError("join needs this site's rows. Give them as --dataset FILE.")

    from fedminimax.sites.invitations import Address, Invitation

    invitation = Invitation.read(arguments.invitation)
    if arguments.address:
        read = partial(Address.read, port=invitation.address.port)
        invitation = replace(invitation, address=read_flag("address", read, arguments.address))

    from fedminimax.sites.site import joining
    from fedminimax.sites.site.consent import Insistence

    insists = Insistence(**{name: value for name in Insistence._fields if (value := getattr(arguments, name))})
    joining.join(invitation, own, arguments.state_dir or usual_state_dir(), insists, arguments.dry_run)


def _parser(usage: str, description: str) -> Parser:
    flags = Parser(usage, description)
    flags.add("--federation", "DIR", "the keys' folder", path, "federation")
    return flags


def _fingerprint(word: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{4}(-[0-9a-f]{4}){7}", word := word.strip().lower()):
        raise InputError("expected a roster as join shows it: eight groups of four digits, with hyphens.")
    return word


def _quorum(word: str) -> int:
    return 0 if word == "all" else values.whole(0)(word)


def _check_one_process(command: str) -> None:
    if this_rank().ranks > 1:
        raise InputError(f"{command} is one process. Start it without torchrun or srun.")
