"""GPUs that a machine without any can route for."""

import torch

from cake_jit.routing import devices

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"


def hoppers(monkeypatch, *names):
    import tvm_ffi  # noqa: F401  # its import asks torch about the GPUs

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(names),
        "current_device": lambda: 0,
        "get_device_capability": lambda _: (9, 0),
        "get_device_name": lambda device: names[device if type(device) is int else device.index],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "_gpu", devices._gpu.__wrapped__)
    monkeypatch.setattr(devices, "_name", devices._name.__wrapped__)
