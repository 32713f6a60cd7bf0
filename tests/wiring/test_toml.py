import pytest

from megaflow.schemas.toml import parse_toml

DOTS = "a." * 100_000 + "a"


@pytest.mark.parametrize(
    "text", [f"{DOTS} = 1", f"[{DOTS}]", f"x = {{ {DOTS} = 1 }}", "'=' . " * 50 + "a = 1"], ids=range(4)
)
def test_a_key_of_many_parts_is_refused(text):
    with pytest.raises(ValueError, match=r"over 32 dotted parts \(at line 2\)"):
        parse_toml(f"first = 1.5\n{text}")


@pytest.mark.parametrize("quote", ["'", '"', "'''", '"""'])
def test_dots_in_text_comments_and_numbers_are_no_key(quote):
    parsed = parse_toml(f"a.b = {quote}{DOTS}{quote} # {DOTS}\nc = [{'1.5, ' * 100}]")

    assert (parsed["a"]["b"], len(parsed["c"])) == (DOTS, 100)


def test_deep_values_are_refused():
    with pytest.raises(ValueError, match="nested too deeply"):
        parse_toml("a = " + "[" * 100_000)
