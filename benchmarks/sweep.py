"""Compiles small random models of many architectures, then replays them in a new process with no compiler."""

from __future__ import annotations

import argparse
import json
import tempfile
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


def try_one(name: str, seed: int) -> dict[str, Any]:
    import torch
    import transformers

    import preheat

    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][1])).eval()
    inputs, before = inputs_for(name), preheat.stats()
    with torch.no_grad():
        got, expected = torch.compile(model)(**inputs), model(**inputs)
    tensors = [key for key, value in expected.items() if isinstance(value, torch.Tensor)]
    right = type(got) is type(expected) and list(got) == list(expected)
    right = right and all(torch.allclose(got[key], expected[key], rtol=1e-3, atol=1e-4) for key in tensors)
    after = preheat.stats()
    # Many architectures share one decorator's code, and together they would pass the recompile limit.
    torch.compiler.reset()
    misses = sum(after.misses.values()) - sum(before.misses.values())
    return {"right": right, "direct_hits": after.direct_hits - before.direct_hits, "misses": misses}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE")
    parser.add_argument("--store", type=Path, help="keep the store here, for `preheat why --dir`")
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.names or list(ARCHITECTURES)
    if args.seed is not None:
        print("RESULT", json.dumps({name: try_one(name, args.seed) for name in names}))
        return 0
    with tempfile.TemporaryDirectory() as root:
        machine = {"store": args.store or Path(root, "store"), "variables": {"PREHEAT_STRICT": "0"}}
        # Another seed gives other weights and inputs.
        cold = run((*UNDER_PREHEAT, __file__, *names, "--seed", 0), **machine)
        warm = run((*UNDER_PREHEAT, __file__, *names, "--seed", 1), compiler=False, **machine)
    print("| architecture | kind | direct hits | misses | equals eager |\n|---|---|--:|--:|---|")
    right = {name: cold[name]["right"] and warm[name]["right"] for name in names}
    for name in names:
        cells = (
            name,
            ARCHITECTURES[name][0],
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
