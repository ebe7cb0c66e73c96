"""A tiny text encoder."""

import torch

import preheat

VOCABULARY = 256


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(VOCABULARY, 8)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.words(ids).tanh().mean(0)


torch.manual_seed(0)
encoder = preheat.compile(Encoder().eval())


# Grad mode belongs to a thread, so it is set here and not at start-up.
@torch.inference_mode()
def embed(text: str) -> list[float]:
    return encoder(torch.tensor(list(text.encode()))).tolist()
