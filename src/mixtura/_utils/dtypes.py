"""Type aliases for arrays, and the two floating-point dtypes."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.signedinteger[Any]]
RecordArray: TypeAlias = NDArray[Any]  # with a structured dtype

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
