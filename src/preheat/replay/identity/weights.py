"""Knows a tensor by its values. Only ``freezing`` needs that: it builds weights into a graph."""

from __future__ import annotations

import ctypes
import hashlib

import torch

from preheat.errors import NotReplayable
from preheat.replay import subclasses
from preheat.replay.tensors import extent

# So much of a GPU's memory is copied to the host at a time.
_PIECE_BYTES = 2**26


def digest(tensor: torch.Tensor) -> str:
    """Returns the SHA-256 of a tensor's values and layout. For a wrapper, those are its inner tensors'."""
    found = hashlib.sha256()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for part in subclasses.unwrapped([tensor]):
            if part.layout is not torch.strided or part.is_meta or part.is_quantized or part.is_nested:
                raise NotReplayable("the values of a frozen weight cannot be read")
            found.update(f"{part.dtype} {list(part.shape)} {part.stride()} {part.is_conj()} {part.is_neg()}".encode())
            span, step = extent(part), _PIECE_BYTES // part.element_size()
            for start in range(0, span, step):
                piece = part.as_strided([min(step, span - start)], [1], part.storage_offset() + start).cpu()
                found.update((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
    return found.hexdigest()
