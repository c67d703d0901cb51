"""Text that is not Unicode is read in the code page that is named, and is never guessed at in silence."""

from pathlib import Path

import pytest

from fedminimax import InputError
from tests.data.tabular.support import encoded, read

WORDS = {
    "cp1250": ("Kraków", "Łódź"),
    "iso8859-2": ("Győr", "Pécs"),
    "cp852": ("Plzeň", "Šternberk"),
    "cp1254": ("Iğdır", "Muş"),
    "cp1257": ("Rīga", "Šiauliai"),
    "cp1253": ("Αθήνα", "Πάτρα"),
    "mac_roman": ("Genève", "Zürich"),
    "shift_jis": ("札幌", "名古屋"),
    "gbk": ("上海", "北京"),
}


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize(("name", "line"), [("a.csv", "{x},{word}\n"), ("a.libsvm", "{word} 1:{x}\n")])
def test_another_code_page_is_announced_with_the_flag_that_reads_it(encoding, name, line):
    lines = [line.format(x=row % 11, word=WORDS[encoding][row % 2]) for row in range(40)]
    Path(name).write_bytes("".join(["x,y\n"] * (name == "a.csv") + lines).encode(encoding))
    assert any("give --text-encoding" in warning for warning in read(name).warnings)
    named = read(name, text_encoding=encoding)
    assert (set(named.classes), named.warnings) == (set(WORDS[encoding]), ())


def test_a_refusal_that_the_misreading_may_cause_names_the_flag():
    text = "wiek,płeć,y\n" + "".join(f"{row},{row % 3},{row % 2}\n" for row in range(40))
    Path("a.csv").write_bytes(text.encode("cp1250"))
    Path("unicode.csv").write_bytes(text.encode())
    with pytest.raises(InputError, match=r"is not a column.*give --text-encoding"):
        read("a.csv", label="płeć")
    with pytest.raises(InputError, match=r"has no column.*give --text-encoding"):
        encoded("a.csv", read("unicode.csv"))


def test_the_warning_shows_the_characters_and_a_model_remembers_the_flag():
    Path("a.csv").write_bytes(("city,y\n" + "Łódź,1\nKraków,0\nŁódź,0\nKraków,1\n" * 9).encode("cp1250"))
    assert "'£óŸ'" in read("a.csv").warnings[0]
    cells, _, warnings = encoded("a.csv", read("a.csv", text_encoding="cp1250"))
    assert (cells["city"][0], warnings) == ("Łódź", [])
