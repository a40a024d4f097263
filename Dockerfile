# The targets are `cpu` (the default), `cuda` and `python`. docs/images.md describes them.

# Debian or Ubuntu, with a glibc no older than that of RUST.
ARG BASE=debian:bookworm-slim
ARG RUST=rust:1.95-bookworm
# `prebuilt` takes target/release/plimsoll, and compiles nothing.
ARG BINARY=compiled
# What the `python` target runs on: `cpu` or `cuda`.
ARG DEVICE=cpu


FROM ${RUST} AS compiled
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY python python
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package plimsoll \
    && strip -o /plimsoll target/release/plimsoll

FROM scratch AS prebuilt
COPY target/release/plimsoll /plimsoll

FROM ${BINARY} AS binary


FROM ${BASE} AS cpu-system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY LICENSE /usr/share/doc/plimsoll/
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true \
      org.opencontainers.image.title=Plimsoll \
      org.opencontainers.image.licenses=Apache-2.0
# Downloads and compiled kernels go below /tmp, which is SageMaker's scratch space.
ENV PLIMSOLL_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/tmp
EXPOSE 8080
# SageMaker runs `IMAGE serve` as root, and the server must get its SIGTERM.
ENTRYPOINT ["plimsoll"]
CMD ["serve"]


# NVIDIA's wheels hold the libraries that we load. A SageMaker host has driver 470 unless it is asked
# for another, and that runs only CUDA 11. So there is an NVRTC for each, and an NCCL: the one for
# CUDA 11 has no code for the H100. Both NCCLs have one name, so that one is kept apart.
FROM ${BASE} AS nvidia
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3-pip \
    && rm -rf /var/lib/apt/lists/*
ARG NVRTC="nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvrtc-cu11==11.8.89"
ARG NCCL=nvidia-nccl-cu12==2.21.5
ARG NCCL_11=nvidia-nccl-cu11==2.21.5
RUN pip install --no-cache-dir --no-deps --target /wheels $NVRTC $NCCL \
    && pip install --no-cache-dir --no-deps --target /wheels-11 $NCCL_11 \
    && mkdir -p /nvidia/lib/cuda-11 /nvidia/share/doc \
    && mv /wheels/nvidia/*/lib/lib*.so.* /nvidia/lib/ \
    && mv /wheels-11/nvidia/nccl/lib/libnccl.so.2 /nvidia/lib/cuda-11/ \
    && rm -f /nvidia/lib/*.alt.* \
    && cp -r /wheels*/*.dist-info /nvidia/share/doc/

FROM cpu-system AS cuda-system
COPY --from=nvidia /nvidia /usr/local
# Not LD_LIBRARY_PATH, which would make PyTorch load these in place of its own.
RUN ldconfig
# The host brings the driver. Some clusters mount it in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=11.4" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM ${DEVICE}-system AS python-system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ffmpeg python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/python
ENV PATH=/opt/python/bin:$PATH
ARG DEVICE
# PyPI's torch is built for CUDA 12.4. This index has one without CUDA's gigabytes.
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Hooks without `model_fn` need neither of these, so both may be empty.
ARG TORCH=torch==2.6.0
ARG PACKAGES="transformers[sentencepiece]==4.51.3 accelerate==1.6.0 peft==0.15.2 Pillow"
RUN if [ -n "$TORCH" ] && [ "$DEVICE" = cpu ]; then \
        pip install --no-cache-dir --index-url "$CPU_TORCH_INDEX" $TORCH; \
    fi \
    && if [ -n "$TORCH$PACKAGES" ]; then pip install --no-cache-dir $TORCH $PACKAGES; fi
# The worker imports this in place of the above for a checkpoint that version 5 saved.
ARG PACKAGES_5=transformers==5.27.1
RUN if [ -n "$PACKAGES" ] && [ -n "$PACKAGES_5" ]; then \
        site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))') \
        && pip install --no-cache-dir --target "$site/transformers-5" $PACKAGES_5 \
        && pip install --no-cache-dir --target "$site/transformers-5" --no-deps peft==0.22.0; \
    fi


# The binary comes last, so that a new one leaves the large layers as they are.
FROM python-system AS python
COPY --from=binary /plimsoll /usr/local/bin/plimsoll

FROM cuda-system AS cuda
COPY --from=binary /plimsoll /usr/local/bin/plimsoll

FROM cpu-system AS cpu
COPY --from=binary /plimsoll /usr/local/bin/plimsoll
