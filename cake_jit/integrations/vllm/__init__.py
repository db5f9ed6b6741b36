"""The vLLM plugin. See docs/serving.md.

vLLM imports this module in every process once cake_jit is installed, so it imports nothing itself.
"""

import os

VARIABLE = "CAKE_JIT_VLLM"


def register() -> None:
    """The entry point, in the group `vllm.general_plugins`."""
    if os.environ.get(VARIABLE):
        from cake_jit.integrations.vllm.plugin import hook_loader

        hook_loader()
