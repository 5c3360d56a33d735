import json
import tempfile
from pathlib import Path

import tokenizers

from halfcheck.service.audit import AuditOptions
from halfcheck.service.audit.inputs.gather import gather_samples
from halfcheck.service.audit.models.load import load_model
from halfcheck.service.audit.models.locate import opened
from halfcheck.service.audit.models.save import save_model


def gather(model, *inputs, **options):
    """The samples that an audit would use. `model` is a path, or a model that then lies alone."""
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(model, Path):
            save_model(model, model := Path(folder, "alone", "model.onnx"))
        with opened(model) as path:
            settings = AuditOptions(inputs=list(inputs), **options)
            return gather_samples(path, load_model(path, settings.pick), settings)


def load_samples(paths, model):
    samples = gather(model, *paths)
    return samples.scenarios, samples.notes


def names(samples):
    return [scenario.name for scenario in samples.scenarios]


def put(folder, files):
    """Writes text, bytes or JSON under each name."""
    for name, content in files.items():
        content = json.dumps(content) if isinstance(content, dict | list) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def laid_out(files, folder):
    """What a server makes of an upload."""
    return put(folder, {name: file.read_bytes() if file else b"" for name, file in files.items()})


WORDS = ["[PAD]", "[UNK]", "[START]", "one", "two", "three", "café"]


def tokenizer_files(**settings):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A", pair="$A $B:1", special_tokens=[]
    )
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": {"pad_token": "[PAD]", **settings}}
