"""Copies from the host that do not wait for the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: type[np.generic] = np.int64) -> Tensor:
    """Copies to the device through a new pinned buffer, which torch reuses only once the copy has run."""
    host = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
