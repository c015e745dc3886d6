"""Checks the compiler's rewrites on many architectures, with random weights.

The models are wide enough for our kernels and deep enough to be rolled, and their batches are
padded and of ragged sizes. Run it in the peers' environment, optionally with classes' names.
architectures.exs prints the table.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from random_models import random_model
from safetensors.torch import load_file, save_file

VOCABULARY, BATCH, LENGTH, PIXELS, DEPTH = 1009, 3, 77, 56, 6

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 288,
    "intermediate_size": 520,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 6,
}
TEXT = SIZES | TOKENS
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 48}
IMAGE = SIZES | {"image_size": PIXELS, "patch_size": 7}
GPT2 = TOKENS | {"n_embd": 288, "n_layer": DEPTH, "n_head": 6, "n_positions": 128}
BART = TOKENS | {"d_model": 288, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": DEPTH, f"{side}_attention_heads": 6, f"{side}_ffn_dim": 520}
T5 = {"vocab_size": VOCABULARY, "d_model": 288, "d_ff": 520, "num_layers": DEPTH, "num_heads": 6}
# Rounding can put a value on the other side of ReLU's corner, which changes the gradient.
T5 |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
DISTILLED = {"dim": 288, "hidden_dim": 520, "n_layers": DEPTH, "n_heads": 6}
MODELS = {
    "AlbertModel": TEXT,  # Bumblebee 0.7 leaves the bias out of its masked language head.
    "BartForConditionalGeneration": BART,
    "BertForMaskedLM": TEXT,
    "CLIPVisionModel": IMAGE,
    "ConvNextModel": {"hidden_sizes": [96, 192], "depths": [1, 1], "num_stages": 2},
    "DeiTModel": IMAGE,
    "Dinov2Model": IMAGE,
    "DistilBertForMaskedLM": TOKENS | DISTILLED,
    "GPT2LMHeadModel": GPT2,
    "GPTBigCodeForCausalLM": GPT2,
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": GROUPED | {"tie_word_embeddings": True},
    "M2M100ForConditionalGeneration": BART | {"pad_token_id": 1},
    "MPNetForMaskedLM": TEXT | {"pad_token_id": 1},
    "MistralForCausalLM": GROUPED | {"sliding_window": 20},
    "ModernBertForMaskedLM": TEXT | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
    "Phi3ForCausalLM": TEXT,
    "PhiForCausalLM": TEXT,
    "Qwen3ForCausalLM": GROUPED,
    "ResNetModel": {"embedding_size": 32, "hidden_sizes": [128, 384], "depths": [2, 1]},
    "RobertaForMaskedLM": TEXT,
    "SmolLM3ForCausalLM": GROUPED,
    "SwinModel": {"image_size": PIXELS, "embed_dim": 192, "depths": [2, 2], "num_heads": [3, 6]},
    "T5ForConditionalGeneration": T5,
    "ViTModel": IMAGE,
}


def inputs_for(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(BATCH, 3, PIXELS, PIXELS)}
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [40], [5]])).long()
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask}
    return inputs | ({"decoder_input_ids": ids.clone()} if model.config.is_encoder_decoder else {})


def save_for_bumblebee(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Saves the model so that Bumblebee 0.7 reads it as transformers does.

    It takes the rotary base from its old key, its window omits the token itself, and it looks for
    tied weights under each of their names.
    """
    config = model.config
    if base := getattr(config, "rope_parameters", {}).get("rope_theta"):
        config.rope_theta = base
    if config.model_type == "mistral":
        config.sliding_window -= 1
    model.save_pretrained(folder)
    state, file = model.state_dict(), folder / "model.safetensors"
    tensors = load_file(file) | {name: state[name] for name in model.all_tied_weights_keys}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)


@torch.no_grad()
def main() -> int:
    transformers.logging.disable_progress_bar()
    script = Path(__file__).resolve().with_suffix(".exs")
    with tempfile.TemporaryDirectory() as root:
        for name in sys.argv[1:] or MODELS:
            torch.manual_seed(0)
            model = random_model(name, MODELS[name], shrink=30)
            case = inputs_for(model)
            case["expected"] = model(**case)[0]
            for key, tensor in case.items():
                case[key] = (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).contiguous()
            save_for_bumblebee(model, Path(root, name))
            save_file(case, Path(root, name, "case"))
        return subprocess.call(
            ["mix", "run", script, root], cwd=script.parents[2] / "elixir_client"
        )


if __name__ == "__main__":
    sys.exit(main())
