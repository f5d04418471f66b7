import fedsieve
from fedsieve.display.wording import summary_text

SETTINGS = {"rounds": 3, "workers": 3, "processes": 1, "compression": {"adaptive": False}}


def test_a_rate_that_costs_accuracy_is_in_the_log_the_history_and_the_summary(capsys):
    result = fedsieve.simulate("digits", training={"optimizer": "adam", "lr": 0.02}, **SETTINGS)
    warning = result.history[-1]["warning"]
    assert "compression.ratio" in warning
    assert capsys.readouterr().err.count(f"WARNING: {warning}") == 1
    assert f"WARNING: {warning}" in summary_text(result.summary)


def test_a_rate_that_costs_nothing_is_only_described():
    result = fedsieve.simulate("digits", **SETTINGS)
    assert not any("warning" in record for record in result.history)
    assert result.history[-1]["compression"] in summary_text(result.summary)
    assert "WARNING" not in summary_text(result.summary)
