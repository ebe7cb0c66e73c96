"""MiniLM behind FastAPI, for serving.py. As a script, it makes the call that a builder needs."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from fastapi import FastAPI
from transformers import AutoModel
from workloads import tokens

import preheat

model = AutoModel.from_pretrained(os.environ["MODEL_FOLDER"], dtype=torch.float32).eval()
encoder = model if os.environ.get("EAGER") else preheat.compile(model)
app = FastAPI()


@app.get("/embed")
def embed(batch: int, length: int) -> list[float]:
    with torch.no_grad():
        return list(encoder(**tokens(batch, length)).last_hidden_state.mean((0, 1)).tolist())


@app.get("/stats")
def stats() -> dict[str, Any]:
    return dataclasses.asdict(preheat.stats())


if __name__ == "__main__":
    embed(1, 16)
