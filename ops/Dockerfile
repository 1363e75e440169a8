# Build from the repository's root: docker build -f ops/Dockerfile --build-arg EXTRAS=worker .
FROM python:3.11-slim AS build

# "gateway,graph" runs every service that needs no model, and has no torch. "worker" runs model workers.
# Every image has "traces" too, since any service may be asked to send them.
ARG EXTRAS=gateway,graph,media
# Another index to take torch from. The default build is for CUDA 13, which needs an NVIDIA driver of 580 or later.
# PyTorch has an index for CUDA 12, and a CPU-only one that saves several GB.
ARG TORCH_INDEX_URL=

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/headrace/bin:$PATH
WORKDIR /source
COPY pyproject.toml ops/constraints.txt ./

# Dependencies come before the source, so that a change of code does not install them again.
RUN python -m venv /opt/headrace \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-deps --constraint constraints.txt --index-url "$TORCH_INDEX_URL" torch; \
    fi \
    && touch LICENSE README.md \
    && pip install --constraint constraints.txt ".[$EXTRAS,traces]"
COPY . .
RUN pip install --no-deps --force-reinstall .


FROM python:3.11-slim

# On a GPU, Triton builds its launchers with a C compiler: "gcc libc6-dev".
ARG SYSTEM_PACKAGES=
RUN if [ -n "$SYSTEM_PACKAGES" ]; then \
        apt-get update && apt-get install -y --no-install-recommends $SYSTEM_PACKAGES && rm -rf /var/lib/apt/lists/*; \
    fi

# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home headrace \
    && install -d -o headrace -g headrace /home/headrace/.cache /home/headrace/files

COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH PYTHONUNBUFFERED=1
# GKE mounts the NVIDIA driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 10001
WORKDIR /home/headrace
ENTRYPOINT ["headrace"]
CMD ["--help"]
