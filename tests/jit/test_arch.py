import pytest

from cake_jit.jit import arch


@pytest.mark.parametrize("text", ["9.0", "9.0a", "90a", "90", "sm_90", "SM90", " sm_90a ", 90, 9.0])
def test_spellings_of_hopper(text):
    assert arch.parse(text) == "sm_90a"


def test_lists():
    expected = ["sm_80", "sm_89", "sm_100a", "sm_120a", "cpu"]
    assert arch.parse_list("8.0 8.9+PTX,10.0a; sm_120;;CPU 80") == expected
    assert arch.parse_list(["8.0", "8.9,10.0", 12.0, "cpu"]) == expected


@pytest.mark.parametrize(
    "text", ["7.5", "sm_95", "8.0a", "12.0f", "hopper", "9", "9.0.1", "gfx942"]
)
def test_anything_else_is_refused_by_name(text):
    with pytest.raises(ValueError, match=f"unknown architecture '{text}'"):
        arch.parse_list(f"9.0 {text}")


def test_an_empty_list_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        arch.parse_list(" ; ")
