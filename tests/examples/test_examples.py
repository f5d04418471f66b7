"""Each example, from a copy of its folder."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

import fedsieve
from fedsieve.authoring.checking import check_task
from fedsieve.run_spec import RunSpec
from fedsieve.tasks.loading import import_file
from fedsieve_common.config.loading import load_config

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def prepare(tmp_path):
    def prepare(name):
        folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("data", "runs"))
        if (folder / "make_sites.py").exists():
            runpy.run_path(str(folder / "make_sites.py"))
        return folder

    return prepare


def simulate(folder, **settings):
    return fedsieve.simulate(folder / "fedsieve.toml", processes=1, progress=False, **settings)


def test_tabular_beats_guessing_the_mean(prepare):
    result = simulate(prepare("tabular"))
    assert result.metrics["loss"] < 0.65  # the targets have a variance of about 1
    assert result.metrics["mae"] < 48


def test_tabular_reads_a_spreadsheet_s_file_and_names_a_bad_cell(prepare):
    folder = prepare("tabular")
    path, load = folder / "data/site-0.csv", import_file(folder / "task.py").task.data
    clean, text = load(fedsieve.Site(0, 4, folder / "data")).tensors, path.read_text()
    path.write_text(text + ",,,\n\n", encoding="utf-8-sig", newline="\r\n")
    torch.testing.assert_close(load(fedsieve.Site(3, 4, path)).tensors, clean)
    for separator in (";", "\t", ", "):
        path.write_text(text.upper().replace(",", separator) + "  \n")
        torch.testing.assert_close(load(fedsieve.Site(3, 4, path)).tensors, clean)
    path.write_text(text.replace("s6", "s6,Age", 1))
    with pytest.raises(ValueError, match="names age more than once"):
        load(fedsieve.Site(0, 4, path))
    path.write_text(text.replace("59.0", "NaN", 1))
    with pytest.raises(ValueError, match="line 2, age: 'NaN' is not a number"):
        load(fedsieve.Site(0, 4, path))


def test_images_learn_with_batch_norm(prepare):
    result = simulate(prepare("images"), rounds=6, evaluate_every=6)
    assert result.metrics["accuracy"] > 0.8
    assert result.model[1].num_batches_tracked == 60


def test_language_tunes_the_last_block_and_sends_nothing_frozen(prepare):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be fetched: {error}")
    folder = prepare("language")
    # One short text both to learn and to test on, so that a single step shows.
    text = (folder / "data/test.txt").read_text(encoding="utf-8")[:700]
    for name in ("site-0", "test"):
        (folder / f"data/{name}.txt").write_text(text, encoding="utf-8")
    result = simulate(folder, rounds=1, workers=1, training={"steps": 1, "batch_size": 2})

    tuned = result.model.state_dict()
    changed = [name for name, tensor in pretrained.state_dict().items() if not torch.equal(tensor, tuned[name])]
    assert len(changed) == 12 and all(name.startswith("transformer.h.5.") for name in changed)
    assert result.model.lm_head.weight is result.model.transformer.wte.weight
    assert result.summary["bytes"]["model_down"] == 0
    assert result.summary["bytes"]["up"] < 120_000
    batch = torch.utils.data.default_collate(import_file(folder / "task.py").load_test())
    with torch.no_grad():
        assert result.metrics["loss"] < pretrained(**batch).loss - 0.02


def check(folder):
    """The warnings of `fedsieve check`."""
    spec = RunSpec(load_config(folder / "fedsieve.toml"))
    return [finding.line for finding in check_task(spec, 0, as_coordinator=True) if finding.is_warning]


def test_opacus_learns_and_its_epsilon_counts_both_halves_of_every_round(prepare):
    from opacus.accountants import RDPAccountant

    result = simulate(folder := prepare("opacus"), rounds=3)  # all of which are split
    assert result.metrics["accuracy"] > 0.75 and not result.summary["persistently_flagged"]
    # A half takes 32 steps a round, and samples its records with a chance of 1 in 32.
    halves = [RDPAccountant(), RDPAccountant()]
    for accountant, passes in zip(halves, (5, 6), strict=True):
        accountant.history = [(1.5, 1 / 32, 32 * passes)]
    expected = sum(accountant.get_epsilon(1e-5) for accountant in halves) / 2
    assert result.history[-1]["sites"]["worker-0"]["epsilon"] == pytest.approx(expected, rel=1e-4)
    assert check(folder) == []


def test_lightning_s_trainer_learns_with_its_optimizer_kept(prepare, tmp_path):
    result = simulate(folder := prepare("lightning"), rounds=5, out=tmp_path / "out")
    assert result.metrics["accuracy"] > 0.9 and not result.summary["persistently_flagged"]
    assert result.history[-1]["sites"]["worker-0"]["train_loss"] < 0.5
    assert all(file.stat().st_size > 100_000 for file in (tmp_path / "out").rglob("round-00000005.state"))
    assert check(folder) == []


def test_peft_trains_an_adapter_and_neither_sends_nor_stores_the_encoder(prepare, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    try:
        for kind in (AutoTokenizer, AutoModel):
            kind.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"sentence-transformers/all-MiniLM-L6-v2 cannot be fetched: {error}")
    result = simulate(prepare("peft"), rounds=4, workers=1, out=(out := tmp_path / "out"))
    assert result.metrics["accuracy"] > 0.55  # of four packages
    assert result.summary["bytes"]["model_down"] == 0
    assert (out / "model.safetensors").stat().st_size < 400_000
    assert sum(file.stat().st_size for file in out.rglob("*") if "sites" not in file.parts) < 2_000_000
