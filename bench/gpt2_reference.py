"""GPT-2 in plain JAX: the independent answer for the tests, and the baseline for the benchmark.

Run as a script, it prints the model's folder, the last logits and the greedy tokens as JSON:

    python bench/gpt2_reference.py --new-tokens 8 464 2068 7586
"""

import argparse
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from jax import Array, lax
from safetensors.numpy import load_file

Params = dict[str, Any]
Cache = list[tuple[Array, Array]]
"""Each block's keys and values, shaped (batch, heads, length, head size)."""


@dataclass(frozen=True)
class Config:
    blocks: int
    heads: int
    epsilon: float


def download(model: str = "distilbert/distilgpt2") -> Path:
    """The model's folder in the Hugging Face cache."""
    files = ["config.json", "generation_config.json", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=files))


def load(folder: Path) -> tuple[Config, Params]:
    """Read a Hugging Face GPT-2 folder. Parameters keep their names, less the common prefix."""
    fields = json.loads((folder / "config.json").read_text())
    params = {
        name.removeprefix("transformer."): jnp.asarray(value)
        for name, value in load_file(folder / "model.safetensors").items()
        if not name.endswith(".attn.bias")  # a stored causal mask, not a parameter
    }
    return Config(fields["n_layer"], fields["n_head"], fields["layer_norm_epsilon"]), params


@partial(jax.jit, static_argnums=0)
def forward(config: Config, params: Params, tokens: Array) -> Array:
    """Logits for every position of `tokens`, which is shaped (batch, length)."""
    hidden, _ = _decode(config, params, tokens, 0, _empty_cache(config, params, *tokens.shape))
    return _logits(params, hidden)


@partial(jax.jit, static_argnums=(0, 3))
def generate(config: Config, params: Params, prompt: Array, count: int) -> Array:
    """The `count` tokens that greedy decoding adds to `prompt`, shaped (batch, count)."""
    batch, length = prompt.shape

    def pick(tokens: Array, start: Array | int, cache: Cache) -> tuple[Array, Cache]:
        hidden, cache = _decode(config, params, tokens, start, cache)
        return jnp.argmax(_logits(params, hidden[:, -1]), axis=-1).astype(prompt.dtype), cache

    def step(carry: tuple[Array, Cache], start: Array) -> tuple[tuple[Array, Cache], Array]:
        token, cache = pick(carry[0][:, None], start, carry[1])
        return (token, cache), token

    first, cache = pick(prompt, 0, _empty_cache(config, params, batch, length + count))
    _, rest = lax.scan(step, (first, cache), jnp.arange(length, length + count - 1))
    return jnp.concatenate([first[:, None], rest.T], axis=1)


def _empty_cache(config: Config, params: Params, batch: int, length: int) -> Cache:
    table = params["wte.weight"]
    zeros = jnp.zeros((batch, config.heads, length, table.shape[1] // config.heads), table.dtype)
    return [(zeros, zeros)] * config.blocks


def _decode(
    config: Config, params: Params, tokens: Array, start: Array | int, cache: Cache
) -> tuple[Array, Cache]:
    """Final hidden states for `tokens`, which follow the `start` positions already in `cache`."""
    batch, length = tokens.shape
    positions = start + jnp.arange(length)
    visible = jnp.arange(cache[0][0].shape[2]) <= positions[:, None]

    def dense(x: Array, name: str) -> Array:
        result: Array = x @ params[f"{name}.weight"] + params[f"{name}.bias"]
        return result

    def norm(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + config.epsilon)
        result: Array = x * params[f"{name}.weight"] + params[f"{name}.bias"]
        return result

    x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
    updated = []
    for block, (keys, values) in enumerate(cache):
        name = f"h.{block}"
        packed = dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        query, key, value = packed.reshape(batch, length, 3, config.heads, -1).transpose(
            2, 0, 3, 1, 4
        )
        keys = lax.dynamic_update_slice_in_dim(keys, key, start, axis=2)
        values = lax.dynamic_update_slice_in_dim(values, value, start, axis=2)
        updated.append((keys, values))
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, keys) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bhkd->bqhd", weights, values).reshape(x.shape)
        x += dense(mixed, f"{name}.attn.c_proj")
        inner = jax.nn.gelu(dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"))
        x += dense(inner, f"{name}.mlp.c_proj")
    return norm(x, "ln_f"), updated


def _logits(params: Params, hidden: Array) -> Array:
    return jnp.einsum("...d,vd->...v", hidden, params["wte.weight"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Greedy decoding with distilgpt2, in plain JAX.")
    parser.add_argument("prompt", type=int, nargs="+", help="token ids")
    parser.add_argument("--new-tokens", type=int, default=8)
    arguments = parser.parse_args()
    folder = download()
    config, params = load(folder)
    prompt = jnp.array([arguments.prompt], jnp.int32)
    logits = forward(config, params, prompt)[0, -1]
    tokens = generate(config, params, prompt, arguments.new_tokens)[0]
    print(json.dumps({"folder": str(folder), "logits": logits.tolist(), "tokens": tokens.tolist()}))


if __name__ == "__main__":
    main()
