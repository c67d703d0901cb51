"""Each real site reads its own times, and tests on its own latest rows. The tables are synthetic."""

from datetime import date, timedelta

import polars as pl

from tests.sites.support import UNMASKED, invite, log, write_sites


def test_each_site_reads_its_times_by_its_own_pattern(programs):
    forms, last_days = {"east": "%d%m%y", "north": "%y%j"}, {}
    write_sites(forms)
    for site, form in forms.items():
        rows = pl.read_csv(f"data/{site}.csv")
        days = [date(1960, 1, 13) + timedelta(days=100 * row) for row in range(len(rows))]
        rows.with_columns(day=pl.Series([f"{day:{form}}" for day in days])).write_csv(f"data/{site}.csv")
        last_days[site] = days[len(days) * 4 // 5], days[-1]
    invite(*forms)
    programs.serve(
        *UNMASKED, "--time-column", "day", "--time-format", forms["east"], "--model", "linear", "--rounds", 1
    )
    programs.join("east")
    programs.join("north", "--time-format", forms["north"])
    programs.finish()
    for site, (first, last) in last_days.items():
        assert f"test {first} to {last}" in log(site)
        assert str(last) not in log("serve")
