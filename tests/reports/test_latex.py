import pytest

from sr_moo.reports.latex import escape_latex


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("[new] *", "{[}new] {*}"),
        (r"\input{a}_50%&", r"\textbackslash{}input\{a\}\_50\%\&"),
        ("a--b|<", r"a-{}-b\textbar{}\ensuremath{<}"),
        ("cafe\u0301 Łódź", r"caf\'{e} \L{}\'{o}d\'{z}"),
        ("图\x7f", "(U+56FE)(U+007F)"),
    ],
)
def test_special_characters_are_escaped(name, expected):
    assert escape_latex(name) == expected
