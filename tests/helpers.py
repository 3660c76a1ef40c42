import csv
import json
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import core
import pretrain
import sample
from interop.hf_loading import LoadOptions
from interop.load import load_model
from loaders.encode.bpe import train_bpe
from runtime.optim import MuonAdamW, OptimizerConfig, TorchOptimizer
from runtime.plan import TrainConfig
from tools import evaluate

ROOT = Path(__file__).parent.parent
CPU = {"device": "cpu", "dtype": "float32"}
TINY = CPU | {"n_layer": 2, "n_embd": 32, "n_head": 4, "seq_len": 16, "global_tokens": 128, "log_every": 1}
SCRIPTS = "مرحبا بالعالم नमस्ते दुनिया किताबें 😀👍🏽 café\n\tdef f(x):\r\n        return  x \u2028"


BYTES = core.Tokenizer(train_bpe([], 259), eos_id=0)  # one token a byte


def write_jsonl(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n")[:-1]]


def prose(n_paragraphs, seed=0, words="the a cat dog bird café sat ran flew on under over mat tree “house” and"):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(words.split(), k=rng.randint(5, 25))) + ".\n\n" for _ in range(n_paragraphs))


PROBES = """year,sentence,phrase,weight
2020,the cat sat on the mat,the mat,3
2020,a dog,ran under,
2024,the bird flew,bird,1
"""


def documents(count, seed=0, **words):
    return [{"text": text} for text in prose(count, seed, **words).split("\n\n")[:-1]]


def resolved(out):
    return json.loads(Path(out, "settings.json").read_text())


def small_tokenizer(folder, vocab_size=300):
    path = Path(folder, "tokenizer.json")
    path.write_text(train_bpe([prose(100)], vocab_size), encoding="utf-8")
    return core.Tokenizer.from_file(path)


def train(data, **overrides):
    """Pretrains a tiny model in this process, and returns its log. It prints samples only if asked."""
    vocabulary = {"vocab_size": 300 if Path(data).suffix in (".txt", ".jsonl") else 64}
    pretrain.main(**TINY | vocabulary | {"data": data, "sample_every": 0} | overrides)
    return read_log(overrides.get("out", "out"))


def prepared(data, **flags):
    """What pretrain.py would train: its model, on the meta device, and its training and validation rows."""
    with mock.patch.object(core, "Run") as make_run, torch.device("meta"):
        training = make_run.return_value.__enter__.return_value
        training.__iter__.return_value = [1]
        pretrain.main(data=data, **CPU | {"seq_len": 16} | flags)
    model, _, rows, _ = make_run.call_args.args
    return model, rows, training.evaluate.call_args.args[0]


def read_log(out="out"):
    with Path(out, "log.csv").open() as file:
        return list(csv.DictReader(file))


def column(log, name):
    return [float(row[name]) for row in log if row.get(name)]


def untimed(log):
    return [{k: v for k, v in row.items() if k not in ("elapsed_s", "tok_per_s", "peak_gib", "mfu")} for row in log]


def load(path="out/last.pt"):
    return torch.load(path, weights_only=True)


def assert_same_weights(one, other, tolerance=0):
    torch.testing.assert_close(load(one)["model"], load(other)["model"], rtol=0, atol=tolerance)


def command(script, ranks=0, **flags):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(launcher if ranks else []), str(ROOT / script), *(f"--{k}={v}" for k, v in flags.items())]


def run(arguments, *, ok=True, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300, **{"input": ""} | options)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def lively_model(**overrides):
    """Weights large enough that attention is not flat, and norm weights that are not 1."""
    shape = {"vocab_size": 64, "seq_len": 32, "n_layer": 2, "n_head": 4, "n_kv_head": 2, "n_embd": 32, "d_ff": 48}
    return enliven(core.get_model(shape | overrides))


def enliven(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(1.0 if weight.ndim == 1 else 0.0, 0.25)
    return model.eval()


class ListedRows(list):
    """Rows in a fixed order."""

    fingerprint = "listed"

    def __getitem__(self, number):
        return super().__getitem__(number % len(self))


def rows_with_targets(counts, seq_len=128):
    rng = np.random.default_rng(0)
    ids = rng.integers(64, size=(len(counts), seq_len + 1))
    targets = np.where(np.arange(seq_len) < np.array(counts)[:, None], ids[:, 1:], core.IGNORE)
    return ListedRows(core.Row(*pair) for pair in zip(ids[:, :-1], targets, strict=True))


def run_settings(**overrides):
    """Settings with which `core.Run` can be driven directly."""
    return core.read_settings("pretrain", CPU | {"lr": 1e-3, "eval_tokens": 0, "max_steps": 1} | overrides)


def train_config(**overrides):
    """What the parts of a run take."""
    return TrainConfig.from_settings(run_settings(**{"seq_len": 128, "global_tokens": 128} | overrides))


def optimizer_for(model, tuning=None, **overrides):
    return MuonAdamW(model, train_config(**overrides), tuning or OptimizerConfig({}), torch.float32)


def sampled(capsys, **flags):
    capsys.readouterr()
    sample.main(json=True, device="cpu", **flags)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def evaluated(capsys, **flags):
    capsys.readouterr()
    evaluate.main(json=True, device="cpu", **{"ckpt": "hf"} | flags)
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def open_model(name, **flags):
    return load_model(str(name), LoadOptions.from_settings(core.read_settings("sample", flags)))


def hf_folder(folder, family, shard_size="1GB", **overrides):
    """Saves a tiny random model of transformers with a tokenizer, and returns the model."""
    import transformers
    from sn38 import architectures

    architectures.register_all()
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
    if family != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2}
    ids = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **shape | ids | overrides)
    model = enliven(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    small_tokenizer(folder)
    return model


def edit_json(path, *removed, **changes):
    content = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in removed} | changes))


def some_ids(*shape):
    return torch.randint(64, shape, generator=torch.Generator().manual_seed(1))


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def with_plain_sgd(monkeypatch, lr):
    """Makes runs take plain gradient steps, so that their weights show their gradients. Returns the flags to give."""

    def build(run):
        return TorchOptimizer(lambda model: torch.optim.SGD(model.parameters(), lr), run._parallel.model, lr)

    monkeypatch.setattr(core.Run, "_build_optimizer", build)
    return {"lr": lr, "schedule": "constant", "warmup_steps": 0, "grad_clip": 0, "export_hf": False}


def assert_same_update(before, after, path="out/last.pt"):
    """That a run changed each weight as much as lies between two of transformers' models."""
    saved = {name.removeprefix("model."): weight for name, weight in load(path)["model"].items()}
    changes = [
        (saved[name.removeprefix("model.")] - old, new - old)
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True)
    ]
    got, expected = (torch.cat([change.detach().flatten() for change in side]) for side in zip(*changes, strict=True))
    assert expected.norm() > 1e-3 and (got - expected).norm() < 1e-4 * expected.norm()


def plain_log_probs(model, prompt, answer, temperature=1.0):
    """Of each token of the answer, by one of transformers' models."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]
