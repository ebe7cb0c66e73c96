"""The files and functions of torch that are on the stack between the user's own frames. A report tells them apart."""

from __future__ import annotations

import os

import torch

TORCH_FOLDER: str = os.path.dirname(torch.__file__) + os.sep


def _in_torch(path: str) -> str:
    return TORCH_FOLDER + path.replace("/", os.sep)


# The file of the wrappers that torch calls compiled and disabled functions through, and their names.
WRAPPERS_FILE = _in_torch("_dynamo/eval_frame.py")
COMPILE_WRAPPER = "compile_wrapper"
DISABLE_WRAPPER = "_fn"
# The file and name of the method that every module is called through.
MODULE_FILE = _in_torch("nn/modules/module.py")
MODULE_CALL = "_wrapped_call_impl"
# Holds the frame that Dynamo starts from when it is given one of torch's own modules.
STAND_IN_FILE = _in_torch("_dynamo/external_utils.py")
# The parts of torch that call the user's code without being inside an operator.
PLAIN_CALLERS = (
    *map(_in_torch, ("nn/", "optim/", "amp/", "distributed/", "multiprocessing/", "utils/_contextlib", "utils/data/")),
    WRAPPERS_FILE,
    STAND_IN_FILE,
)
