"""The tasks on hospitals' tables, and what screening makes of those hospitals."""

import math
import os
from pathlib import Path

import pytest
import torch

import fedsieve
from fedsieve.tasks.loading import find_task
from fedsieve.tasks.tcga_brca import concordance, cox_loss
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import TaskError

PATIENTS = [f"{40 + n}.0,1.0,{1 + n % 4},130,250,0,2,150,0,2.3,?,?,?,{n % 3}" for n in range(9)]
HEADER = ",".join(["pid", "age_at_index", *(f"feature{n}" for n in range(38)), "E", "T"])


def build(name, path):
    return find_task(name, path)(Config(task=name, rounds=1, workers=1).for_workers())


def real(name):
    path = Path(os.environ.get("FEDSIEVE_TEST_DATA", "")) / "real-sites" / name
    if not path.is_dir():
        pytest.skip("needs FEDSIEVE_TEST_DATA, a folder that holds real-sites/")
    return path


def hospital(tmp_path, text):
    (tmp_path / "processed.one.data").write_bytes(text.encode())
    return build("heart", tmp_path).data(fedsieve.Site(0, 1)).tensors


def test_heart_leaves_out_incomplete_patients_and_tests_on_a_third_of_the_rest(tmp_path):
    features, labels = hospital(tmp_path, "\n".join([*PATIENTS, PATIENTS[0].replace("130", "?")]))
    tested = build("heart", tmp_path).test_data().tensors
    assert (features.shape, len(tested[1])) == ((6, 13), 3)
    ages = torch.cat([features, tested[0]])[:, 0] * 10 + 55
    assert sorted(zip(ages.round().tolist(), [*labels.tolist(), *tested[1].tolist()], strict=True)) == [
        (40 + n, int(n % 3 > 0)) for n in range(9)
    ]


@pytest.mark.parametrize("separator", [", ", ";", "\t"])
def test_heart_reads_a_file_as_a_spreadsheet_saves_it(tmp_path, separator):
    clean = hospital(tmp_path, "\n".join(PATIENTS))
    lines = [f"{line},".replace(",", separator).replace("?", '"?"') for line in [*PATIENTS, ","]]
    saved = "\ufeff" + "\r\n".join(lines) + "\r\n\r\n"
    assert all(map(torch.equal, hospital(tmp_path, saved), clean, strict=True))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (PATIENTS[0].replace(",", " "), "has 1 values, not 14"),
        (f"{PATIENTS[0]}\n{PATIENTS[1]},7", "Line 2 .* has 15"),
        (PATIENTS[0].replace("130", "high"), "Line 1 .*'high'"),
        (PATIENTS[0].replace("130", "nan"), "not a finite number"),
        (PATIENTS[0].replace("130", "?"), "Every patient"),
    ],
)
def test_a_bad_hospital_file_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(TaskError, match=cause):
        hospital(tmp_path, text)


def test_a_missing_folder_or_a_wrong_number_of_workers_is_named(tmp_path):
    for name in ("heart", "tcga-brca"):
        with pytest.raises(TaskError, match=r"needs data\.path"):
            build(name, None)
    hospital(tmp_path, "\n".join(PATIENTS))
    with pytest.raises(TaskError, match="set workers = 1"):
        build("heart", tmp_path).data(fedsieve.Site(0, 4))
    with pytest.raises(TaskError, match=r"Cannot read .*brca\.csv"):
        build("tcga-brca", tmp_path).data(fedsieve.Site(0, 6))


def test_tcga_names_a_patient_who_has_a_fold_and_no_record(tmp_path):
    (tmp_path / "brca.csv").write_text(f"{HEADER}\nA,{'1,' * 40}9\n")
    (tmp_path / "train_test_split.csv").write_text("pid,fold2\nA,train_0\nB,test_0\n")
    with pytest.raises(TaskError, match=r"Line 3 .* names 'B'"):
        build("tcga-brca", tmp_path).data(fedsieve.Site(0, 1))


def test_coxs_loss_and_concordance_are_those_worked_by_hand():
    risks, labels = torch.tensor([[2.0], [0.0], [1.0]]), torch.tensor([1.0, 2.0, -3.0])
    expected = (math.log(math.e**2 + 1 + math.e) - 2 + math.log(1 + math.e)) / 3
    assert float(cox_loss(torch.nn.Identity(), (risks, labels))) == pytest.approx(expected)
    assert concordance(risks, labels) == pytest.approx(2 / 3)


@pytest.mark.parametrize("samples", [256, 0])
@pytest.mark.parametrize(
    ("name", "workers", "lr", "metric"), [("heart", 4, 0.05, "accuracy"), ("tcga-brca", 6, 0.5, "concordance")]
)
def test_no_honest_hospital_is_dropped(tmp_path, name, workers, lr, metric, samples):
    settings = {"data": {"path": real(name)}, "training": {"lr": lr}, "detection": {"reference_samples": samples}}
    result = fedsieve.simulate(name, workers=workers, rounds=30, out=tmp_path, processes=1, progress=False, **settings)
    assert not result.summary["persistently_flagged"]
    assert sum(bool(record["flagged"]) for record in result.history) <= 0.15 * 30
    assert result.metrics[metric] > 0.7


@pytest.mark.parametrize("seed", range(4))
def test_a_hospital_that_flips_its_labels_ends_up_dropped_and_no_other_does(seed):
    settings = {"data": {"path": real("heart")}, "attack": {"kind": "label-flip"}, "processes": 1, "progress": False}
    result = fedsieve.simulate("heart", workers=4, rounds=60, seed=seed, **settings)
    assert all(record["flagged"] == result.summary["byzantine"] for record in result.history[-5:])
    assert result.summary["detection"]["fdp"] <= 0.1
