"""The package of docs/extending.md, installed outside fedsieve."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import history, summary
from tests.test_docs import ROOT, blocks


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extending")
    for _, title, text in blocks(ROOT / "docs/extending.md"):
        if title:
            (folder / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / title).write_text(text, encoding="utf-8")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", folder / "installed"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, folder / "extras"], check=True)
    return folder


def fedsieve_run(project, *arguments, installed=True):
    environment = os.environ | ({"PYTHONPATH": str(project / "installed")} if installed else {})
    command = [sys.executable, "-m", "fedsieve", "run", "trial.toml", *arguments]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


def test_a_codec_a_detector_and_an_attack_from_another_package_play_a_real_run(project):
    done = fedsieve_run(project, "--out", "out")
    assert done.returncode == 0, done.stderr
    result = summary(project / "out")
    assert [record["flagged"] for record in history(project / "out")] == [result["byzantine"]] * 3
    assert result["workers"][result["byzantine"][0]]["flag_reason"] == "its update is too long"
    assert result["bytes"]["payload_up"] == pytest.approx(result["bytes"]["dense"] / 4, rel=0.01)
    assert result["metrics"]["accuracy"] > 0.6


def test_the_config_knows_their_names_and_options_only_where_they_are_installed(project):
    assert "did you mean 'norm-bound'?" in fedsieve_run(project, "--set", "detection.method=norm-bund").stderr
    assert "disguise does not apply to shuffle" in fedsieve_run(project, "--set", "attack.disguise=true").stderr
    assert "compression.scheme = 'float16': should be 'subspace'" in fedsieve_run(project, installed=False).stderr
