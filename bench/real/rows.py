"""The rows of `scripts/bench models`, and the models that they run."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nx_bridge_bench"

REPOSITORIES = {
    "smollm": "HuggingFaceTB/SmolLM2-135M",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet": "microsoft/resnet-50",
    "whisper": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
}

OURS, TORCH, ONNX, CT2 = "NxBridge", "PyTorch", "ONNX Runtime", "CTranslate2"
COMPILED = "torch.compile"

NEW_TOKENS = 32


@dataclass(frozen=True)
class Row:
    """`target` and `memory_target` are ratios to the fastest peer. The first peer is the reference
    for the outputs.
    """

    name: str
    title: str
    model: str
    task: str
    peers: tuple[str, ...]
    target: float | None
    memory_target: float | None = None
    batch: int = 1
    tokens: int = 16
    weights: str = "f32"
    memory_limit: int | None = None
    device: str = "cpu"

    @property
    def label(self) -> str:
        return self.title.format(batch=self.batch, tokens=f"{self.tokens:,}", new=NEW_TOKENS)


def _generation(name: str, kind: str, *rest: object, **options: object) -> Row:
    title = "SmolLM2-135M, {tokens} + {new} tokens, " + kind
    return Row(name, title, "smollm", "generate", *rest, **options)


def _smollm(name: str, work: str, task: str, *rest: object, **options: object) -> Row:
    return Row(name, f"SmolLM2-135M, {work}", "smollm", task, *rest, **options)


_MINILM = ("MiniLM, {batch} x {tokens} tokens", "minilm", "embed", (TORCH, ONNX, CT2))
_RESNET = ("ResNet-50, batch {batch}", "resnet", "classify", (TORCH, ONNX), 0.95)
_DROPOUT = "MiniLM, gradient with dropout on {batch} x {tokens} tokens"
_GRADIENT = "loss and gradient on {tokens} tokens"

# The short rows come first, so that a run that is cut short has most of the table.
ROWS = [
    _generation("generate", "f32", (TORCH, CT2), 1.0),
    _generation("generate-long", "f32", (TORCH, CT2), 0.9, tokens=512),
    _generation("restart", "first call over a later one", (), None),
    _generation("s8", ":s8 beside int8", (CT2,), 1.0, weights="s8"),
    _generation("s4", ":s4 beside int8", (CT2,), 1.0, weights="s4"),
    _generation("axon-int8", "Axon.Quantization beside int8", (CT2,), 1.0, weights="axon"),
    _generation("bf16", "bf16", (TORCH,), 0.5, 1.3, weights="bf16"),
    Row("minilm-1", *_MINILM, 1.2),
    Row("minilm-32", *_MINILM, 1.0, batch=32, tokens=128),
    Row("resnet-1", *_RESNET),
    Row("resnet-8", *_RESNET, batch=8),
    Row("whisper", "Whisper tiny, {new} tokens", "whisper", "generate", (TORCH, CT2), 1.0),
    Row("t5", "T5 small, {tokens} + {new} tokens", "t5", "generate", (TORCH, CT2), 1.0, tokens=32),
    Row("dropout", _DROPOUT, "minilm", "dropout", (TORCH,), 1.0, batch=8, tokens=512),
    _smollm(
        "forward", "forward on {tokens} tokens", "forward", (TORCH, CT2), 0.9, 1.2, tokens=4096
    ),
    _smollm("gradient", _GRADIENT, "gradient", (TORCH,), 1.0, 1.0, tokens=1024),
    _smollm(
        "gradient-limit",
        _GRADIENT + ", recomputing",
        "gradient",
        (TORCH,),
        1.2,
        1.0,
        tokens=1024,
        memory_limit=1_800_000_000,
    ),
    _smollm("perplexity", "perplexity on {tokens} tokens", "perplexity", (), None, tokens=512),
]


def _on_gpu(row: Row) -> Row:
    peers = (TORCH, COMPILED) if row.peers else ()
    title = row.title.replace("beside int8", "beside bf16")
    # On an H100 the gradient needs at least 1.92 GB.
    row = replace(row, memory_limit=row.memory_limit and 2_000_000_000)
    return replace(row, title=title, peers=peers, target=1.0, memory_target=None, device="cuda")


_IN_BF16 = [
    replace(row, name=f"{row.name}-bf16", title=f"{row.title}, bf16", weights="bf16")
    for row in ROWS
    if row.name in ("forward", "gradient")
]

GPU_ROWS = [_on_gpu(row) for row in ROWS + _IN_BF16]
