"""`fedminimax invite`, `serve` and `join`."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedminimax.cli.flags import Parser, config_from
from fedminimax.cli.help import metavar
from fedminimax.config import values
from fedminimax.config.declaration import read_flag
from fedminimax.config.settings import READING_SETTINGS, SETTINGS
from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError, flag

INVITE = """\
Make an invitation for each site, and the first time also the federation's certificates.
An invitation holds the site's private key: send it by a way that you trust."""
SERVE = """\
Coordinate training across the invited sites. It takes the flags of training, without the data,
and writes the usual run folder. The same command with the same --out resumes."""
JOIN = """\
Take part in a study with rows that stay here. The coordinator gives the settings; the flags below
say how this site's file is written, and what the site allows. The same command resumes."""

AT_THE_SITES = ("dataset", "test_data", "image_root")
JOIN_FLAGS = {
    "dataset": "this site's table, LIBSVM file, .npz, folder of images or CAN log",
    "test_data": "a table of test rows, instead of holding a fifth out",
    "image_root": "where the paths of the images that its table lists start [the table's folder]",
    "out": "the site's folder [runs/NAME]",
    "label": "refuse a study whose --label is another",
    "drop_columns": "columns that are not read, and whose names are not told",
    "fewest_rows": "refuse a study that asks for statistics of fewer rows [5]",
    "scaling": "exact allows a study whose statistics may rest on a single row",
    "epsilon": "insist on --dp example, and never spend more than this",
    "statistics_epsilon": "with --epsilon, 0 allows a study that takes exact statistics and scores",
    "delta": "with --epsilon, the largest δ to accept [1e-06]",
    "model": "the site's own copy of the study's model, as file.py:name",
    "task": "likewise, of its task",
    "algorithm": "likewise, of its algorithm",
    "init": "likewise, of the weights that it starts from",
    "baselines": "false skips training alone at the end [true]",
}


def invite(words: list[str]) -> None:
    flags = _parser("invite NAME… [--address HOST:PORT]", INVITE)
    flags.add_argument("names", nargs="*", default=[], metavar="NAME", help="the sites' names")
    flags.add_argument("--address", metavar="HOST:PORT", help="where sites reach the coordinator [127.0.0.1:7433]")
    flags.add_argument("--revoke", nargs="*", metavar="NAME", help="shut these sites out, also from a running study")
    parsed = flags.parse(words)
    names, revoked = parsed["names"], parsed.get("revoke")
    if revoked == []:  # As in `invite va --revoke`.
        names, revoked = [], names
    if not (names or revoked):
        raise InputError("name the sites, as in `fedminimax invite north south`.")

    from fedminimax.sites.addresses import Address
    from fedminimax.sites.invitations import Federation

    federation = (Federation.read if revoked else Federation.read_or_found)(_folder(parsed))
    if "address" in parsed:
        federation.address = read_flag("address", Address.read, parsed["address"])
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
    flags.add_argument("--listen", metavar="HOST:PORT", help="0.0.0.0 lets other machines in [127.0.0.1, invited port]")
    flags.add_argument("--quorum", default=0, metavar="N", help="replies with which a round may go on [all]")
    flags.add_argument("--deadline", default="5m", metavar="TIME", help="how long each phase waits for the rest [5m]")
    flags.add_argument("--join-time", metavar="TIME", help="how long the start waits for the rest [--deadline]")
    flags.add_settings(SETTINGS)
    parsed = flags.parse(words)
    for name in AT_THE_SITES:
        if name in parsed:
            raise InputError(f"the coordinator holds no rows. Leave {flag(name)} out: each site gives its own to join.")
    _check_one_process("serve")
    folder, listen = _folder(parsed), parsed.pop("listen", "127.0.0.1")
    quorum = read_flag("quorum", values.whole(0), 0 if parsed["quorum"] == "all" else parsed["quorum"])
    deadline = read_flag("deadline", values.duration, parsed.pop("deadline"))
    join_time = read_flag("join_time", values.duration, parsed.pop("join_time", deadline))
    del parsed["quorum"]
    # A simulation's config.toml names its data, which is not here.
    config = config_from(parsed | {"dataset": "table-at-sites", "test_data": None, "baselines": None})

    from fedminimax.sites.addresses import Address
    from fedminimax.sites.invitations import Federation

    federation = Federation.read(folder)
    address = read_flag("listen", partial(Address.read, port=federation.address.port), listen)

    from fedminimax.sites.coordinator import serve as serving
    from fedminimax.sites.coordinator.client_manager import Rules

    serving.serve(config, federation, address, Rules(quorum, deadline, join_time))


def join(words: list[str]) -> None:
    flags = Parser("join INVITATION --dataset FILE", JOIN)
    flags.add_argument("invitation", metavar="INVITATION", help="the file that the coordinator sent")
    flags.add_argument("--address", metavar="HOST:PORT", help="the coordinator's, if the invitation's is out of date")
    flags.add_argument("--dry-run", action="store_true", help="show the study and what would leave; send none of it")
    for name, help in JOIN_FLAGS.items():
        flags.add_argument(flag(name), metavar=metavar(name), help=help)
    flags.add_settings([*READING_SETTINGS, "data_dir", "cache_dir", "inception_weights", "device"])
    parsed = flags.parse(words)
    _check_one_process("join")
    path, address = Path(values.path(parsed.pop("invitation"))), parsed.pop("address", None)
    dry_run = parsed.pop("dry_run", False)
    own = config_from(parsed)
    if "dataset" not in own.given:
        raise InputError("join needs this site's rows. Give them as --dataset FILE.")

    from fedminimax.sites.addresses import Address
    from fedminimax.sites.invitations import Invitation

    invitation = Invitation.read(path)
    if address:
        read = partial(Address.read, port=invitation.address.port)
        invitation = replace(invitation, address=read_flag("address", read, address))

    from fedminimax.sites.site import joining

    joining.join(invitation, own, compare=own.baselines or "baselines" not in own.given, dry_run=dry_run)


def _parser(usage: str, description: str) -> Parser:
    flags = Parser(usage, description)
    flags.add_argument("--federation", default="federation", metavar="DIR", help="the keys' folder [federation]")
    return flags


def _folder(parsed: dict[str, Any]) -> Path:
    return Path(read_flag("federation", values.path, parsed.pop("federation")))


def _check_one_process(command: str) -> None:
    if this_rank().ranks > 1:
        raise InputError(f"{command} is one process. Start it without torchrun or srun.")
