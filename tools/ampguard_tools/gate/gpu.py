"""Asks the NVIDIA driver for a GPU, so that the gate need not build for one that is not there."""

import ctypes


def gpu_obstacle() -> str:
    """Returns why this machine cannot run on cuda, or "" if it can."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "cuda is required, but this machine has no NVIDIA driver (libcuda.so.1)"
    error, devices = driver.cuInit(0), ctypes.c_int()
    if error == 0 and driver.cuDeviceGetCount(ctypes.byref(devices)) == 0 and devices.value > 0:
        return ""
    return (
        f"cuda is required, but the NVIDIA driver finds no usable GPU (cuInit gave {error}); "
        "check nvidia-smi and CUDA_VISIBLE_DEVICES"
    )
