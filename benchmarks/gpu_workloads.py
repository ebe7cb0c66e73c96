"""The models and requests that are measured on a GPU. The weights are random, so nothing is downloaded."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workloads import Compile, Request, Workload

# Set for a rehearsal, to the folder that holds the stand-in GPU's Python package.
STAND_IN = "BENCHMARK_STAND_IN"


@dataclass(frozen=True)
class GpuWorkload(Workload):
    """Each request copies its answer to the host, so its time includes the GPU's work."""

    model_type: str
    config: dict[str, Any]
    # What the stand-in gets in place of these parts of the config.
    tiny: dict[str, Any]
    # cuDNN multiplies in TF32, which keeps ten bits.
    rounding: float = field(default=5e-3, kw_only=True)

    def write_config(self, folder: Path) -> str:
        from transformers import AutoConfig

        config = self.config | (self.tiny if STAND_IN in os.environ else {})
        AutoConfig.for_model(self.model_type, **config).save_pretrained(folder)
        return str(folder)

    def load(self, folder: str) -> Any:
        import torch
        import transformers

        torch.manual_seed(0)
        # The stand-in has no fused attention.
        options = {"attn_implementation": "eager"} if STAND_IN in os.environ else {}
        config = transformers.AutoConfig.from_pretrained(folder)
        model = self.model_class().from_config(config, **options).eval().cuda()
        torch.cuda.synchronize()
        return model


def _tokens(model: Any, *shape: int) -> Any:
    import torch

    return torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).cuda()


def _decode(model: Any, compile: Compile) -> list[Request]:
    import torch
    from transformers import StaticCache

    length = model.config.max_position_embeddings
    cache, tokens = StaticCache(config=model.config, max_cache_len=length), _tokens(model, 1, length)
    step = compile(model.forward, mode="reduce-overhead")
    # Given tokens, since the likeliest of a random model's would depend on rounding.
    prompt, rest = tokens[:, : length // 2], [each.clone() for each in tokens[:, length // 2 :].split(1, dim=1)]

    @torch.no_grad()
    def request() -> Any:
        cache.reset()
        model(prompt, past_key_values=cache)
        return torch.cat([step(token, past_key_values=cache).logits[0, :, :64].clone() for token in rest]).cpu()

    return [request]


def _classify(model: Any, compile: Compile) -> list[Request]:
    import torch

    compiled, generator, side = compile(model), torch.Generator().manual_seed(0), model.config.image_size
    batches = [torch.randn(batch, 3, side, side, generator=generator).cuda() for batch in (8, 8, 4, 16)]
    return [torch.no_grad()(lambda images=images: compiled(images).logits.cpu()) for images in batches]


def _train(model: Any, compile: Compile) -> list[Request]:
    import torch

    compiled, tokens = compile(model.train()), _tokens(model, 8, model.config.max_position_embeddings)

    def step() -> Any:
        model.zero_grad()
        compiled(tokens, labels=tokens).loss.backward()
        return torch.stack([weight.grad.norm() for weight in model.parameters()]).cpu()

    return [step]


_TINY_TRANSFORMER = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 8,
}

GPU_WORKLOADS = {
    "gpu-decode": GpuWorkload(
        "Llama, 4 layers, decoding with a static cache and CUDA graphs",
        "AutoModelForCausalLM",
        _decode,
        "llama",
        {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 5632, "max_position_embeddings": 128},
        _TINY_TRANSFORMER,
    ),
    "gpu-vision": GpuWorkload(
        "ResNet-18",
        "AutoModelForImageClassification",
        _classify,
        "resnet",
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "image_size": 224},
        {"embedding_size": 8, "depths": [1], "hidden_sizes": [8], "image_size": 16},
    ),
    "gpu-train": GpuWorkload(
        "BERT, 4 layers, training step",
        "AutoModelForMaskedLM",
        _train,
        "bert",
        # Compiled dropout draws other random numbers than eager's.
        {"num_hidden_layers": 4, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        _TINY_TRANSFORMER,
    ),
}
