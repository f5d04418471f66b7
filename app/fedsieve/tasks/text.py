"""Next-token prediction on a folder of text files, by an LSTM with tied embeddings.

Tokens are UTF-8 bytes, so that sites need not agree on a vocabulary or reveal theirs.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.task import Site, Task

DEBIAN_FOLDER = Path("/usr/share/games/fortunes")
_TOKENS = 256
_WIDTH = 96
_CONTEXT = 32
_HELD_OUT = 10  # one passage in this many, from the end of each file
_MOST_TEST_PASSAGES = 1000


class Lstm(nn.Module):
    """An LSTM of 99,328 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_TOKENS, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.output = nn.Linear(_WIDTH, _TOKENS)
        self.output.weight = self.embedding.weight
        # The usual deviation of 1 is far too large for an output layer.
        nn.init.normal_(self.embedding.weight, std=2 * _WIDTH**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        """Scores as batch × token × position, which is how cross-entropy takes them."""
        scores: Tensor = self.output(self.lstm(self.embedding(tokens.long()))[0])
        return scores.transpose(1, 2)


def build(_settings: WorkerSettings, path: Path | None) -> Task:
    source = path or DEBIAN_FOLDER

    def data(site: Site) -> TensorDataset:
        files = _text_files(source)
        if source.is_dir():
            if len(files) < site.count:
                raise TaskError(
                    f"{source} has {len(files)} text files for {site.count} workers; "
                    "lower workers, or give a worker its own file with --data FILE"
                )
            files = files[site.index :: site.count]
        return _dataset([_passages(file)[0] for file in files])

    def test_data() -> TensorDataset:
        passages = torch.cat([_passages(file)[1] for file in _text_files(source)])
        if not len(passages):
            raise TaskError(
                f"{source} has too little text to hold any out; a file needs {_HELD_OUT * _CONTEXT + 1} bytes"
            )
        return _dataset([passages[:: -(-len(passages) // _MOST_TEST_PASSAGES)]])

    return Task(model=Lstm, data=data, test_data=test_data)


def _text_files(source: Path) -> list[Path]:
    """The files by name, without hidden ones, second links to a file or the indexes that `fortune` keeps."""
    if source.is_file():
        return [source]
    files = {
        file.resolve(): file
        for file in sorted(source.glob("[!.]*"), reverse=True)
        if file.is_file() and not (file.suffix == ".dat" and file.with_suffix("").is_file())
    }
    if not files:
        raise TaskError(f"There are no text files in {source}; set data.path, or install Debian's fortunes")
    return sorted(files.values())


def _passages(file: Path) -> tuple[Tensor, Tensor]:
    """A file's training and test passages. No token is predicted in two, so a worker's halves are disjoint."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TaskError(f"{file} is not UTF-8 text (see byte {error.start:,}); convert it, or move it away") from None
    except OSError as error:
        raise TaskError(f"Cannot read {file}: {error.strerror}") from None
    tokens = torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())
    count = max(0, len(tokens) - 1) // _CONTEXT
    passages = tokens.as_strided((count, _CONTEXT + 1), (_CONTEXT, 1))
    training = count - count // _HELD_OUT
    return passages[:training], passages[training:]


def _dataset(parts: list[Tensor]) -> TensorDataset:
    passages = torch.cat(parts)
    return TensorDataset(passages[:, :-1], passages[:, 1:].long())
