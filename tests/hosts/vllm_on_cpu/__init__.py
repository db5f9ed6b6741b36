"""A vLLM platform on which the CUDA wheel runs with CPU torch. `scripts/setup-vllm` registers it.

The layers take the paths that they take on CUDA, and plain PyTorch stands in for the kernels.
"""


def platform_class():
    return "vllm_on_cpu.platform.StandInPlatform"
