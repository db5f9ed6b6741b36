# From the repository's root, on a machine that needs no GPU:
#   docker build -f scripts/examples/Dockerfile --build-arg ARCH=9.0 -t swiglu-server .
#   docker run --gpus all --read-only -p 8000:8000 swiglu-server

# This image has g++, and torch's wheel brings NVRTC.
FROM python:3.12-bookworm AS build
ARG ARCH=9.0
COPY pyproject.toml README.md /app/src/
COPY cake_jit /app/src/cake_jit
COPY csrc_templates /app/src/csrc_templates
COPY routes /app/src/routes
RUN python3 -m venv /app/venv && /app/venv/bin/pip install --no-cache-dir /app/src
COPY scripts/examples/usage.txt /app/
RUN CAKE_JIT_CACHE_DIR=/app/kernels /app/venv/bin/cake-jit prewarm --arch "$ARCH" --from /app/usage.txt

# This one has the same glibc and no compiler.
FROM python:3.12-slim-bookworm
ARG ARCH=9.0
COPY --from=build /app/venv /app/venv
COPY --from=build /app/kernels /app/kernels
COPY scripts/examples/server.py scripts/examples/usage.txt /app/
ENV CAKE_JIT_PREBUILT=/app/kernels CAKE_JIT_NO_COMPILE=1
USER 54321
RUN /app/venv/bin/cake-jit prewarm --check --arch "$ARCH" --from /app/usage.txt
CMD ["/app/venv/bin/python", "/app/server.py", "--host", "0.0.0.0", "--record", "/app/usage.txt"]
