"""Moves tensors at the speed of the link, and keeps working when they exceed the device.

`tensorferry.torch` puts PyTorch models on it.
"""

import atexit

from . import _native, errors
from ._native import Checkpoint, Device, Entry, Tensor, devices, save
from .errors import *

__all__ = ["Checkpoint", "Device", "Entry", "Tensor", "devices", "save"]
__all__ += errors.__all__
__version__ = _native.VERSION

atexit.register(_native.stop_releasing)
