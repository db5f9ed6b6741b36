# vLLM's server with the plugin on. From the repository's root, on a machine that needs no GPU:
#   docker build -f scripts/examples/Dockerfile --build-arg MODEL=Qwen/Qwen3-8B-FP8 -t server .
#   docker run --gpus all --ipc=host -v vllm:/home/vllm -p 8000:8000 server [FLAGS OF vllm serve]
# The build reads only the model's config.json. The server downloads the weights into the volume.

# It has g++, NVRTC, and every package that cake_jit needs but tomlkit.
FROM vllm/vllm-openai:v0.35.0
ARG MODEL=Qwen/Qwen3-8B-FP8
ARG ARCH=9.0
COPY pyproject.toml README.md /app/src/
COPY cake_jit /app/src/cake_jit
COPY csrc_templates /app/src/csrc_templates
COPY routes /app/src/routes
# To satisfy torch, pip would otherwise replace the newer NCCL that the image has chosen.
RUN python3 -m pip install --no-cache-dir --no-deps /app/src tomlkit
RUN CAKE_JIT_CACHE_DIR=/app/kernels cake-jit prewarm --vllm "$MODEL" --arch "$ARCH"

ENV MODEL=$MODEL CAKE_JIT_VLLM=1 CAKE_JIT_PREBUILT=/app/kernels CAKE_JIT_NO_COMPILE=1
USER vllm
RUN cake-jit prewarm --check --vllm "$MODEL" --arch "$ARCH"
ENTRYPOINT ["sh", "-c", "exec vllm serve \"$MODEL\" \"$@\"", "sh"]
