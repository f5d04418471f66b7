import random
import re

import pytest

from fedsieve_common.config.loading import MAX_CONFIG_BYTES, load_config, parse_overrides
from fedsieve_common.errors import ConfigError

BASE = 'task = "tâche 1.py:task"\nrounds = 3\nworkers = 4\n'
FULL = BASE + 'start_from = "../poids.pt"\n[data]\npath = "mes données"  # ici\n[training]\nlr = 0.5\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, **saving):
        path = tmp_path / "dossier à moi" / "run.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, **{"encoding": "utf-8"} | saving)
        return load_config(path, parse_overrides(assignments))

    return load


@pytest.mark.parametrize("saving", [{}, {"newline": "\r\n"}, {"newline": "\r"}, {"encoding": "utf-8-sig"}])
def test_paths_start_beside_the_file_however_it_was_saved(load, tmp_path, saving):
    config, folder = load(FULL, **saving), tmp_path / "dossier à moi"
    assert config.task == f"{folder}/tâche 1.py:task"
    assert config.data.path == folder / "mes données"
    assert config.start_from.resolve() == tmp_path / "poids.pt"
    assert config.training.lr == 0.5


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_by_name(load, encoding):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(FULL, encoding=encoding)


def test_overrides_need_no_quotes_and_their_paths_start_here(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(FULL, "training.steps=7", "data.path=other", "data.split=dirichlet:0.5", "detection.trusted=[a, b]")
    assert (config.training.steps, config.training.lr, config.data.split) == (7, 0.5, "dirichlet:0.5")
    assert config.data.path == tmp_path / "other"
    assert config.detection.trusted == ("a", "b")


def test_a_path_that_looks_like_a_number_is_a_path(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("2024", "1.50", "2024-01-31", "'a b'"):
        assert load(BASE, f"data.path={name}").data.path == tmp_path / name.strip("'")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("seeed = 1", "did you mean seed?"),
        ("[trainig]\nlr = 1", "did you mean training?"),
        ("[training]\nbatch-size = 1", "did you mean training.batch_size?"),
        ("[training]\nlearning_rate = 1", "did you mean training.lr?"),
        ("[training]\nlocal_epochs = 1", "did you mean training.epochs?"),
        ("[training]\nepochs = 1\nsteps = 5", "training.epochs"),
        ("[training]\nseed = 1", "seed belongs above the first [table]"),
        ("lr = 0.1", "lr belongs under [training]"),
        ("fdr = 0.1", "fdr belongs under [detection]"),
        ('[compression]\nscheme = "Subspce"', "did you mean 'subspace'?"),
        ('compression = "none"', "should be a table"),
        ("seed = true", "should be a number"),
        ("[training]\nlr = nan", "training.lr = nan"),
        ('start_from = ""', "start_from is empty"),
        ('start_from = "~nobody-at-all/weights.pt"', "start_from"),
        ("[training]\nlr = 0,05", "lr = 0,05"),
        ("device = “cpu”", "not curly"),
        ("seed =\xa01", "no-break space"),
        ('start_from = "C:\\Users\\me"', "single quotes"),
        ("rounds = 4", "only once"),
        ("[compression]\nrotate = True", "lower case"),
        ("seed: 1", "key = value"),
        ("```", "Remove the ```"),
        ("seed = [", "seed = ["),
    ],
)
def test_a_mistake_is_named_with_its_mend(load, lines, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(BASE + lines)


def test_an_empty_missing_or_huge_file_is_explained(load, tmp_path):
    with pytest.raises(ConfigError, match="workers is missing; add a line such as workers = 8"):
        load("")
    with pytest.raises(ConfigError, match="No such file"):
        load_config(tmp_path / "absent.toml")
    with pytest.raises(ConfigError, match="too large"):
        load("#" * (MAX_CONFIG_BYTES + 1))


def test_damaged_files_load_or_get_a_config_error(load):
    generator, refused = random.Random(0), 0
    for _ in range(300):
        text = list(FULL)
        for _ in range(generator.randint(1, 3)):
            text[generator.randrange(len(text))] = generator.choice([*"\"'[]{}=.,#\\\n\0~-9é", ""])
        try:
            load("".join(text))
        except ConfigError:
            refused += 1
    assert 100 < refused < 300
