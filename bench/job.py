"""The benchmark jobs, and the trainers that run them."""

import json
import random
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Llama:
    """A model's shape, with the keys of config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool

    def layer_matrices(self) -> int:
        """The values of the matrices of all layers."""
        hidden = self.hidden_size
        kv_size = hidden // self.num_attention_heads * self.num_key_value_heads
        layer = hidden * (2 * hidden + 2 * kv_size + 3 * self.intermediate_size)
        return self.num_hidden_layers * layer

    def parameters(self) -> int:
        embeddings = 1 if self.tie_word_embeddings else 2
        norms = 2 * self.num_hidden_layers + 1
        return self.layer_matrices() + (embeddings * self.vocab_size + norms) * self.hidden_size

    def config(self) -> dict[str, object]:
        return asdict(self) | {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
        }


BENCH_MODEL = Llama(384, 1024, 6, 6, 6, 4096, tie_word_embeddings=False)
SMOLLM2_135M = Llama(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True)
ONE_BILLION = Llama(2048, 5632, 20, 32, 4, 32000, tie_word_embeddings=False)


@dataclass(frozen=True)
class Job:
    """A model and its batches of random tokens. The default is the bench job."""

    model: Llama = BENCH_MODEL
    batch: int = 8  # samples per step, over all replicas
    micro_batch: int = 4  # samples per replica, which runs its whole share in one pass
    positions: int = 256  # each sample has one more token, which is only a label

    def tokens(self) -> int:
        return self.batch * self.positions

    def flops(self) -> float:
        """FLOPs of one step's matmuls, counting only the causal half of attention."""
        model = self.model
        looked_up = 0 if model.tie_word_embeddings else model.vocab_size * model.hidden_size
        attention = model.num_hidden_layers * self.positions * model.hidden_size
        return 6.0 * (model.parameters() - looked_up + attention) * self.tokens()

    def write(self, folder: Path, steps: int) -> list[str]:
        """Writes the model and the data, and returns the flags that every trainer takes."""
        model, data = folder / "model", folder / "rows.jsonl"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(self.model.config()))
        generator = random.Random(0)
        with data.open("w") as file:
            for _ in range(steps * self.batch):
                ids = generator.choices(range(self.model.vocab_size), k=self.positions + 1)
                print(json.dumps({"input_ids": ids}), file=file)
        flags = {
            "model": model,
            "data": data,
            "steps": steps,
            "batch": self.batch,
            "micro-batch": self.micro_batch,
            "seq-len": self.positions + 1,
            "lr": LEARNING_RATE,
            "clip": 1.0,
        }
        return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


@dataclass(frozen=True)
class Trainer:
    """A command that is one rank of a job, takes Job's flags and writes OUT/metrics.jsonl."""

    name: str
    command: tuple[str, ...]
    flags: tuple[str, ...]  # which override the job's
    warm_up_steps: int = 1

    def run(self, job: Job, folder: Path, steps: int) -> list[str]:
        """The command for `job`, whose files and output go in `folder`."""
        return [*self.command, *job.write(folder, steps), "--out", str(folder / "out"), *self.flags]


FARSPAN = (sys.executable, "-m", "farspan")
FARSPAN_TRAIN = (*FARSPAN, "train", "--device", "cpu", "--threads", "1")
# Forces PyTorch's own matmul, on processors where Farspan would choose a faster one.
ON_ATEN = ("env", "FARSPAN_PRODUCTS=aten")


def farspan(flags: str, aten: bool = False) -> Trainer:
    command = (*(ON_ATEN if aten else ()), *FARSPAN_TRAIN, "--no-shuffle")
    name = f"farspan {flags}" + (", ATen's matmul" if aten else "")
    return Trainer(name, command, tuple(flags.split()), 2 if "--pp" in flags else 1)


def peer(name: str, flags: str, warm_up_steps: int = 1) -> Trainer:
    return Trainer(name, (sys.executable, "-m", "bench.peers"), tuple(flags.split()), warm_up_steps)
