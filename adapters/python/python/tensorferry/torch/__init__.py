"""Runs PyTorch models that are larger than the device, and reads and writes their files."""

from ._files import load_file, safe_open, save_file
from ._handle import Handle, offload

__all__ = ["Handle", "load_file", "offload", "safe_open", "save_file"]
