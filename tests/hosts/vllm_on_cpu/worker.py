import contextlib
import time

import torch
from vllm.config import CompilationMode
from vllm.distributed.device_communicators import shm_broadcast
from vllm.v1.worker.cpu_worker import CPUWorker, Worker
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_on_cpu import kernels, runner_ops

kernels.install()
runner_ops.install()
torch.accelerator.empty_host_cache = lambda: None
shm_broadcast.sched_yield = lambda: time.sleep(0.001)  # ranks that spin would starve the others


class StandInWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's binds memory with a compiled op

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def determine_available_memory(self):
        if self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()
