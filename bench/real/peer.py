"""Runs rows on PyTorch, ONNX Runtime or CTranslate2. worker.py has the requests that it answers."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rows import COMPILED, CT2, NEW_TOKENS, ONNX, TORCH
from safetensors.numpy import load_file, save_file

Request = dict[str, Any]
Arrays = dict[str, np.ndarray]
Call = Callable[[], dict[str, Any]]
Prepare = Callable[[Request, Arrays], Call]

CORES = len(os.sched_getaffinity(0))
WHISPER_END = 50257


def load_torch(load: Request, compiled: bool = False) -> Prepare:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(CORES)
    kind = {
        "smollm": "AutoModelForCausalLM",
        "minilm": "AutoModel",
        "resnet": "AutoModelForImageClassification",
        "whisper": "AutoModelForSpeechSeq2Seq",
        "t5": "AutoModelForSeq2SeqLM",
    }[load["model"]]
    dtype, device = torch.float32 if load["weights"] == "f32" else torch.bfloat16, load["device"]
    model = getattr(transformers, kind).from_pretrained(load["path"], dtype=dtype).eval().to(device)
    if device == "cuda":
        # TF32, as XLA's default is.
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    if load["model"] == "resnet":
        model = model.to(memory_format=torch.channels_last)
    # `generate` compiles its own step, when its cache is static.
    if compiled and load["task"] != "generate":
        model.compile(mode="reduce-overhead")

    def prepare(row: Request, arrays: Arrays) -> Call:
        call = task(row, {name: torch.from_numpy(x).to(device) for name, x in arrays.items()})

        def awaited() -> dict[str, Any]:
            torch.compiler.cudagraph_mark_step_begin()
            outputs = call()
            torch.cuda.synchronize()
            return outputs

        return awaited if device == "cuda" else call

    def task(row: Request, inputs: dict[str, Any]) -> Call:
        def gradient() -> dict[str, Any]:
            model.zero_grad()
            loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
            loss.backward()
            return {
                "loss": loss.detach().reshape(1),
                "first_query": model.model.layers[0].self_attn.q_proj.weight.grad.T,
                "last_norm": model.model.norm.weight.grad,
            }

        def with_dropout() -> dict[str, Any]:
            model.zero_grad()
            model.train()(**inputs)[0].sin().mean().backward()
            model.eval()
            return {}

        def generate() -> dict[str, Any]:
            # Whisper's own `generate` would add language detection and retries.
            tokens = transformers.GenerationMixin.generate(model, **inputs)
            return {"tokens": tokens[:, -NEW_TOKENS:]}

        match row["task"]:
            case "gradient":
                if row["memory_limit"]:
                    model.gradient_checkpointing_enable()
                    model.train()
                return gradient
            case "dropout":
                return with_dropout
            case "generate":
                model.generation_config = transformers.GenerationConfig(
                    max_new_tokens=NEW_TOKENS,
                    min_new_tokens=NEW_TOKENS,
                    eos_token_id=model.config.eos_token_id,
                    pad_token_id=model.config.eos_token_id,
                    decoder_start_token_id=model.generation_config.decoder_start_token_id,
                    use_cache=True,
                    cache_implementation="static" if compiled else None,
                )
                return torch.inference_mode()(generate)
            case "classify":
                images = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
                return torch.inference_mode()(lambda: {"logits": model(images).logits})
            case "embed":
                return torch.inference_mode()(lambda: {"hidden": model(**inputs)[0]})
            case _:
                last = {"logits_to_keep": 1, "use_cache": False}
                return torch.inference_mode()(lambda: {"logits": model(**inputs, **last)[0][:, 0]})

    return prepare


def load_onnx(load: Request) -> Prepare:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(load["path"], options, ["CPUExecutionProvider"])

    def prepare(row: Request, inputs: Arrays) -> Call:
        if row["task"] == "classify":
            return lambda: {"logits": session.run(None, inputs)[0]}
        ids = inputs["input_ids"]
        inputs |= {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return lambda: {"hidden": session.run(None, inputs)[0]}

    return prepare


def load_ctranslate2(load: Request) -> Prepare:
    # Its converters would import these, and their memory would count against it.
    sys.modules.update(torch=None, transformers=None)
    import ctranslate2 as ct2

    kinds = {"smollm": ct2.Generator, "minilm": ct2.Encoder, "t5": ct2.Translator}
    type_ = "float32" if load["weights"] == "f32" else "int8"
    kind = kinds.get(load["model"], ct2.models.Whisper)
    model = kind(load["path"], compute_type=type_, intra_threads=CORES)
    vocabulary = json.loads(next(Path(load["path"]).glob("*vocabulary.json")).read_bytes())
    ids_of = {token: id_ for id_, token in enumerate(vocabulary)}

    def transcribe(inputs: Arrays) -> Call:
        features = ct2.StorageView.from_array(inputs["input_features"])
        prompt = inputs["decoder_input_ids"].tolist()
        # It generates at most half of `max_length`.
        options = {"max_length": 2 * NEW_TOKENS, "beam_size": 1, "suppress_blank": False}
        options["suppress_tokens"] = [WHISPER_END]
        return lambda: {"tokens": model.generate(features, prompt, **options)[0].sequences_ids}

    def prepare(row: Request, inputs: Arrays) -> Call:
        if load["model"] == "whisper":
            return transcribe(inputs)
        ids = inputs["input_ids"].tolist()
        words = [[vocabulary[id_] for id_ in sequence] for sequence in ids]

        def translate() -> dict[str, Any]:
            lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
            [result] = model.translate_batch(words, beam_size=1, **lengths)
            return {"tokens": [[ids_of[word] for word in result.hypotheses[0]]]}

        def generate(**options: Any) -> Any:
            return model.generate_batch(words, include_prompt_in_result=False, **options)[0]

        match load["model"], row["task"]:
            case "t5", _:
                return translate
            case _, "embed":
                return lambda: {"hidden": model.forward_batch(ids).last_hidden_state}
            case _, "generate":
                lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
                return lambda: {"tokens": generate(**lengths).sequences_ids}
            case _:
                options = {"max_length": 1, "return_logits_vocab": True}
                return lambda: {"logits": np.array(generate(**options).logits[0][0])[None]}

    return prepare


def on_host(x: Any) -> np.ndarray:
    if hasattr(x, "is_floating_point"):
        x = (x.float() if x.is_floating_point() else x).cpu()
    return np.ascontiguousarray(np.asarray(x))


def main() -> None:
    loaders = {TORCH: load_torch, ONNX: load_onnx, CT2: load_ctranslate2}
    loader = (loaders | {COMPILED: functools.partial(load_torch, compiled=True)})[sys.argv[1]]
    for line in sys.stdin:
        request, reply = json.loads(line), {}
        match request["op"]:
            case "load":
                prepare = loader(request)
            case "prepare":
                call = prepare(request, load_file(request["inputs"]))
            case "time":
                started = time.perf_counter()
                for _ in range(request["count"]):
                    outputs = None
                    outputs = call()
                reply["seconds"] = (time.perf_counter() - started) / request["count"]
            case "save":
                save_file({name: on_host(x) for name, x in outputs.items()}, request["path"])
            case "device_peak":
                reply["bytes"] = sys.modules["torch"].cuda.max_memory_allocated()
        print("\nreply " + json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
