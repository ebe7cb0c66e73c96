"""Compiles small random models of many architectures, then replays them in a new process with no compiler."""

from __future__ import annotations

import argparse
import copy
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from machines import UNDER_PREHEAT, run

TEXT = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 64, "d_model": 16, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
PATCHES = TEXT | {"image_size": 16, "patch_size": 8}
WAVES = TEXT | {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [4, 2], "num_conv_pos_embeddings": 4}
WAVES |= {"num_conv_pos_embedding_groups": 2}

# Name in transformers: kind, and the configuration that makes it small.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("encoder", TEXT),
    "roberta": ("encoder", TEXT),
    "distilbert": ("encoder", TEXT | {"hidden_dim": 32}),
    "albert": ("encoder", TEXT | {"embedding_size": 8}),
    "deberta-v2": ("encoder", TEXT),
    "mpnet": ("encoder", TEXT),
    "gpt2": ("decoder", TEXT),
    "llama": ("decoder", DECODER),
    "mistral": ("decoder", DECODER),
    "qwen3": ("decoder", DECODER),
    "gemma2": ("decoder", DECODER),
    "gpt_neox": ("decoder", TEXT),
    "opt": ("decoder", TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "mixtral": ("decoder", DECODER | {"num_local_experts": 2}),
    "t5": ("encoder-decoder", T5),
    "bart": ("encoder-decoder", BART),
    "vit": ("vision", PATCHES),
    "dinov2": ("vision", PATCHES),
    "convnext": ("vision", {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2}),
    "swin": ("vision", {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}),
    "whisper": ("audio", BART | {"num_mel_bins": 8, "max_source_positions": 8}),
    "wav2vec2": ("audio", WAVES),
}
KINDS = {name: kind for name, (kind, _) in ARCHITECTURES.items()}
KINDS |= {"unet": "diffusion", "flux": "diffusion", "llama-lora": "adapter"}


def inputs_for(name: str) -> dict[str, Any]:
    import torch

    ids = torch.randint(3, 60, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    match ARCHITECTURES[name][0]:
        case "vision":
            return {"pixel_values": torch.randn(2, 3, 16, 16)}
        case "audio" if name == "whisper":
            return {"input_features": torch.randn(2, 8, 16), "decoder_input_ids": ids}
        case "audio":
            return {"input_values": torch.randn(2, 64)}
        case "encoder-decoder":
            return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids.flip(1)}
    return {"input_ids": ids, "attention_mask": mask}


def from_diffusers(name: str) -> tuple[Any, dict[str, Any]]:
    import diffusers
    import torch

    if name == "unet":
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
        inputs = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 3, 8)}
        return diffusers.UNet2DConditionModel(**blocks, **sizes, layers_per_block=1), inputs | {"timestep": 5}
    sizes = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    widths = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": [4, 4, 8]}
    shapes = {"hidden_states": (2, 6, 4), "encoder_hidden_states": (2, 3, 8), "pooled_projections": (2, 8)}
    shapes |= {"timestep": (2,), "img_ids": (6, 3), "txt_ids": (3, 3)}
    return diffusers.FluxTransformer2DModel(**sizes, **widths), {key: torch.rand(it) for key, it in shapes.items()}


def from_transformers(name: str, layers: int) -> Any:
    import transformers

    depths = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers")
    sizes = {key: layers if key in depths else size for key, size in ARCHITECTURES[name][1].items()}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))


def with_adapter(model: Any) -> tuple[Any, Callable[[], None]]:
    """Returns the model with a LoRA adapter, and a function that swaps other weights in."""
    import peft
    import torch
    from peft.utils import hotswap

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    hotswap.prepare_model_for_compiled_hotswap(model, target_rank=4)

    def swap() -> None:
        other = {key: torch.randn_like(it) for key, it in model.state_dict().items() if "lora_" in key}
        hotswap.hotswap_adapter_from_state_dict(model, other, "default", model.peft_config["default"])

    return model, swap


def agrees(compiled: Any, model: Any, inputs: dict[str, Any], with_gradients: bool) -> bool:
    import torch

    def observe(call: Any) -> tuple[Any, list[Any]]:
        with torch.set_grad_enabled(with_gradients):
            answer = call(**inputs)
        tensors = [each for each in answer.values() if isinstance(each, torch.Tensor)]
        if with_gradients:
            weights = [each for each in model.parameters() if each.requires_grad]
            loss = sum(each.sin().sum() for each in tensors)
            tensors += torch.autograd.grad(loss, weights, materialize_grads=True)
        return (type(answer), list(answer)), tensors

    (kind, got), (eager_kind, expected) = observe(compiled), observe(model)
    scale = max(1, *(each.abs().max().item() for each in expected))
    pairs = zip(got, expected, strict=True)
    return kind == eager_kind and all(torch.allclose(*pair, rtol=1e-3, atol=1e-4 * scale) for pair in pairs)


def try_one(name: str, seed: int, by_regions: bool) -> dict[str, Any]:
    import torch

    import preheat

    torch.manual_seed(seed)
    kind, swap, before = KINDS[name], None, preheat.stats()
    if kind == "diffusion":
        model, inputs = from_diffusers(name)
    else:
        base = "llama" if kind == "adapter" else name
        model, inputs = from_transformers(base, layers=1 + by_regions), inputs_for(base)
        if kind == "adapter":
            model, swap = with_adapter(model)
    model.eval()
    if by_regions:
        compiled = preheat.compile(model, regions="auto")
    elif kind == "diffusion":
        compiled = copy.deepcopy(model)
        compiled.compile_repeated_blocks(fullgraph=True)
    else:
        compiled = torch.compile(model)
    right = agrees(compiled, model, inputs, with_gradients=by_regions)
    if swap:
        swap()
        right &= agrees(compiled, model, inputs, with_gradients=by_regions)
    after = preheat.stats()
    # Many architectures share one decorator's code, and together they would pass the recompile limit.
    torch.compiler.reset()
    misses = sum(after.misses.values()) - sum(before.misses.values())
    return {"right": right, "direct_hits": after.direct_hits - before.direct_hits, "misses": misses}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE")
    parser.add_argument("--store", type=Path, help="keep the store here, for `preheat why --dir`")
    parser.add_argument("--regions", action="store_true", help="two layers each, by regions, and with gradients")
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.names or list(KINDS)
    if args.seed is not None:
        # Where `make` puts diffusers and peft.
        sys.path.append(os.path.join(sys.prefix, "sweep"))
        print("RESULT", json.dumps({name: try_one(name, args.seed, args.regions) for name in names}))
        return 0
    with tempfile.TemporaryDirectory() as root:
        machine = {"store": args.store or Path(root, "store"), "variables": {"PREHEAT_STRICT": "0"}}
        # Another seed gives other weights and inputs.
        command = (*UNDER_PREHEAT, __file__, *names, *["--regions"] * args.regions, "--seed")
        cold = run((*command, 0), **machine)
        warm = run((*command, 1), compiler=False, **machine)
    print("| architecture | kind | direct hits | misses | equals eager |\n|---|---|--:|--:|---|")
    right = {name: cold[name]["right"] and warm[name]["right"] for name in names}
    for name in names:
        cells = (
            name,
            KINDS[name],
            warm[name]["direct_hits"],
            warm[name]["misses"],
            "yes" if right[name] else "NO",
        )
        print("|", " | ".join(map(str, cells)), "|")
    direct = sum(bool(warm[name]["direct_hits"]) and not warm[name]["misses"] for name in names)
    print(f"\n{direct} of {len(names)} had direct hits only; {sum(right.values())} were right")
    return int(not all(right.values()))


if __name__ == "__main__":
    raise SystemExit(main())
