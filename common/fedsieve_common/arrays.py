"""Names for the array types that cross module boundaries."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Octets = NDArray[np.uint8]
