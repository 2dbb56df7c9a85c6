"""The number formats, and the other choices that leave a model the same."""

from dataclasses import dataclass
from typing import Literal, get_args

DType = Literal["float32", "bfloat16"]
Precision = Literal["default", "high", "highest"]
DTYPES, PRECISIONS = get_args(DType), get_args(Precision)


@dataclass(frozen=True)
class Compute:
    """How the numbers are computed. No part of a saved model."""

    dtype: str = "float32"
    precision: str = "default"
    remat: bool = False
    fused: bool = False  # the kernels of `nn.kernels`; they have no forward-mode derivative
