"""What earlier releases stored. The files under format-*/ never change: a new format gets a new folder."""

import json
import shutil
from pathlib import Path
from string import Template

import pytest

from fedminimax.sites import certificates
from tests.sites.support import NAMES, log, simulate
from tests.support import TO_ROUNDING, gap, metrics, weights

STORED = Path(__file__).with_name("format-1")
SITES = ("east", "west")


def fill_in_keys(folder, sites=SITES):
    """Keys are secret and certificates expire, so the stored files have placeholders for them."""
    authority = certificates.new_authority()
    identities = {"authority": authority, "coordinator": certificates.for_coordinator(authority)}
    identities |= {site: certificates.for_site(authority) for site in sites}
    values = {}
    for name, (certificate, key) in identities.items():
        parts = {"certificate": certificate, "key": key, "fingerprint": certificates.fingerprint(certificate)}
        values |= {f"{name}_{part}": json.dumps(text).strip('"') for part, text in parts.items()}
    for path in folder.iterdir():
        path.write_text(Template(path.read_text()).substitute(values))
    return authority, values


@pytest.mark.usefixtures("with_exact_statistics")
def test_a_study_goes_on_from_its_invitations_and_folders(programs):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    fill_in_keys(Path("federation"))
    programs.serve("--rounds", 4)
    for site in SITES:
        programs.join(site)
    simulated = simulate("--config", STORED / "run/config.toml", "--rounds", 4)
    programs.finish()
    for folder in ("run", *(f"runs/{site}" for site in SITES)):
        assert gap(weights(folder), weights(simulated)) < TO_ROUNDING, log("serve")
        assert metrics(folder)[0] == metrics(STORED / folder)[0]


@pytest.mark.parametrize("has_checkpoint", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_masked_study_goes_on_from_its_tokens_keys_and_stored_sums(has_checkpoint, programs):
    """Its sites' keys for masks are stored as they were made, for this sample alone."""
    stored = STORED.with_name("format-2")
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    if not has_checkpoint:  # As after a crash, the study then comes back to each of its stored sums.
        shutil.rmtree("run/checkpoint")
        for name in ("model", "best"):
            Path(f"run/{name}.safetensors").unlink()
    authority, values = fill_in_keys(Path("federation"), NAMES)
    Path("federation/enrolled").mkdir()
    for site in NAMES:
        own, token = certificates.for_site(authority), values[f"{site}_fingerprint"]
        Path(f"federation/enrolled/{token}.pem").write_text(own.certificate)
        keys = Path(f"state/fedminimax/keys/{site}.json")
        keys.with_stem(token[:32]).write_text(json.dumps(json.loads(keys.read_text()) | own._asdict()))
    programs.serve("--rounds", 4)
    for site in NAMES:
        programs.join(site)
    # Its sites are of nearly one size, and go on weighing alike, which those of a new run do not.
    Path("as-begun.toml").write_text('near_sizes = "equal"\n' + (stored / "run/config.toml").read_text())
    simulated = simulate("--config", "as-begun.toml", "--rounds", 4)
    programs.finish()
    assert "sum" in " ".join(log("east").split("masks", 1)[1].split())
    for folder in ("run", *(f"runs/{site}" for site in NAMES)):
        assert gap(weights(folder), weights(simulated)) < TO_ROUNDING, log("serve")
