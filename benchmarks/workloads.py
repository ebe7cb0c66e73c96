"""The models and requests that are measured. Each workload compiles with whatever `compile` it is given."""

from __future__ import annotations

import abc
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_SHAPES = [(1, 16), (1, 23), (4, 31), (8, 12), (1, 40), (3, 64)]
IMAGE_BATCHES = [1, 1, 2, 4, 1, 3]

Request = Callable[[], Any]
Compile = Callable[..., Any]


@dataclass(frozen=True)
class Workload(abc.ABC):
    title: str
    loader: str
    # Takes the model and a compile function, and gives the requests to answer.
    requests: Callable[[Any, Compile], list[Request]]
    # How far an answer may be from eager's, as a share of its largest float. A small logit is a sum of large terms.
    rounding: float = field(default=5e-5, kw_only=True)

    def model_class(self) -> Any:
        import transformers

        return getattr(transformers, self.loader)

    @abc.abstractmethod
    def load(self, folder: str) -> Any: ...


@dataclass(frozen=True)
class Pretrained(Workload):
    repository: str

    def load(self, folder: str) -> Any:
        import torch

        return self.model_class().from_pretrained(folder, dtype=torch.float32).eval()

    def download(self) -> str:
        from huggingface_hub import snapshot_download

        return snapshot_download(
            self.repository, allow_patterns=["config.json", "generation_config.json", "model.safetensors"]
        )


class Quantised(Pretrained):
    def load(self, folder: str) -> Any:
        # Where `make` puts torchao, so that transformers does not import it in the other workloads.
        sys.path.append(os.path.join(sys.prefix, "apart"))
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model := super().load(folder), Int8WeightOnlyConfig())
        return model


class Frozen(Pretrained):
    def load(self, folder: str) -> Any:
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        return super().load(folder)


def tokens(batch: int, length: int) -> dict[str, Any]:
    import torch

    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(batch * length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _forward_calls(model: Any, inputs: list[dict[str, Any]]) -> list[Request]:
    import torch

    return [torch.no_grad()(lambda kwargs=kwargs: model(**kwargs)) for kwargs in inputs]


def _encode(model: Any, compile: Compile) -> list[Request]:
    return _forward_calls(compile(model), [tokens(*shape) for shape in TEXT_SHAPES])


def _predict(model: Any, compile: Compile) -> list[Request]:
    return _forward_calls(compile(model), [tokens(*shape) | {"use_cache": False} for shape in TEXT_SHAPES])


def _classify(model: Any, compile: Compile) -> list[Request]:
    import torch

    generator = torch.Generator().manual_seed(0)
    images = [{"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)} for batch in IMAGE_BATCHES]
    return _forward_calls(compile(model), images)


def _train(model: Any, compile: Compile) -> list[Request]:
    import torch

    # Compiled dropout draws other random numbers than eager's, and the gradients could not be compared.
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    compiled, batch = compile(model), tokens(8, 32)

    def step() -> dict[str, Any]:
        model.zero_grad()
        output = compiled(**batch)
        (output.last_hidden_state.square().mean() + output.pooler_output.square().mean()).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    return [step]


def _generate(model: Any, compile: Compile) -> list[Request]:
    model.forward = compile(model.forward)
    return [lambda: model.generate(**tokens(1, 12), max_new_tokens=20, do_sample=False, pad_token_id=50256)]


WORKLOADS = {
    "minilm": Pretrained("MiniLM", "AutoModel", _encode, MINILM),
    "resnet": Pretrained("ResNet-50", "AutoModelForImageClassification", _classify, "microsoft/resnet-50"),
    # At (8, 12), eager itself is 0.001 from the answer in float64.
    "smollm": Pretrained(
        "SmolLM2-135M", "AutoModelForCausalLM", _predict, "HuggingFaceTB/SmolLM2-135M-Instruct", rounding=2e-4
    ),
    "train": Pretrained("MiniLM training step", "AutoModel", _train, MINILM, rounding=5e-6),
    "generate": Pretrained("distilgpt2 generate()", "AutoModelForCausalLM", _generate, "distilbert/distilgpt2"),
    "quantised": Quantised("MiniLM, int8 weights", "AutoModel", _encode, MINILM),
    "frozen": Frozen("ResNet-50, frozen", "AutoModelForImageClassification", _classify, "microsoft/resnet-50"),
}
