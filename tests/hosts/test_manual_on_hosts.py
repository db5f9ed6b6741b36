"""The manual's examples that need a training library."""

import pytest
from hosts.post_training import forget_precision
from manual import pages_with, run_examples

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("page", pages_with("hosts"), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    forget_precision()
    assert run_examples(page, "hosts", tmp_path)["trainer"].state.global_step == 1
    assert "linear_log_probs" in capsys.readouterr().out
