"""A LoRA adapter on a small pretrained encoder, trained by Hugging Face's Trainer.

It tells which package of Python's standard library a line of documentation is from. Every machine fetches the encoder
itself, so only the adapter and the classifier travel, and only they are saved.
"""

import ast
import random
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import fedsieve

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "logging", "unittest")
TEST_LINES = 800

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)


def make_model() -> nn.Module:
    encoder = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=len(PACKAGES))
    return get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))


@cache
def lines() -> list[dict[str, object]]:
    """The docstrings' lines of five words or more, tokenized and shuffled."""
    found = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found |= {line.strip(): label for line in text.splitlines() if len(line.split()) >= 5}
    samples = [{**tokenizer(text, truncation=True, max_length=16), "labels": label} for text, label in found.items()]
    return random.Random(0).sample(samples, len(samples))


def train(model: nn.Module, batches: torch.utils.data.DataLoader) -> float:
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        max_steps=len(batches),
        per_device_train_batch_size=batches.batch_size,
        lr_scheduler_type="constant",
        seed=int(torch.randint(2**31, ())),  # the Trainer seeds torch itself, by default alike in every round
        use_cpu=not next(model.parameters()).is_cuda,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model, arguments, batches.collate_fn, train_dataset=batches.dataset, optimizers=(batches.optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train().training_loss


task = fedsieve.Task(
    model=make_model,
    data=lambda site: lines()[TEST_LINES + site.index :: site.count],
    test_data=lambda: lines()[:TEST_LINES],
    collate=transformers.DataCollatorWithPadding(tokenizer),
    train=train,
)
