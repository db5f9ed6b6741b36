import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_on_cpu import loopback

CACHE_BYTES = 128 << 20


class StandInPlatform(Platform):
    """vLLM has other layers, routers and weight layouts for a CPU and for a platform out of its
    tree. This one says that it is neither, and so gets `forward_cuda` and the experts' ops."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    def is_out_of_tree(self):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        loopback.install()
        vllm_config.parallel_config.worker_cls = "vllm_on_cpu.worker.StandInWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.cache_config.kv_cache_memory_bytes = (
            vllm_config.cache_config.kv_cache_memory_bytes or CACHE_BYTES
        )
        compilation = vllm_config.compilation_config
        compilation.compile_sizes = compilation.compile_sizes or []
        passes = compilation.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # they fuse into CUDA kernels
        inductor = compilation.inductor_compile_config
        inductor.update(combo_kernels=False, benchmark_combo_kernel=False)
        inductor.update({"cpp.simdlen": 1, "cpp.vec_isa_ok": False})  # scalar code builds sooner

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm_on_cpu.attention.Backend"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_on_cpu.collectives.Communicator"

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def use_custom_op_collectives(cls):
        return True

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 8 << 30

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def num_compute_units(cls, device_id=0):
        return torch.get_num_threads()

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def manual_seed_all(cls, seed):
        pass
