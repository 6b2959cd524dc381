# From the checkout's root:  docker build --file cluster/Dockerfile --tag evoke .
# PyTorch's wheel brings its own CUDA libraries, so a host needs only NVIDIA's container toolkit and driver: 580 or later
# for CUDA 13.
FROM python:3.12-slim

# Triton compiles a launcher when an engine starts, so the compiler stays in the image. It also needs Python.h, which this
# base image has. On another, install python3-dev.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY . /opt/evoke/checkout
RUN PIP_NO_CACHE_DIR=1 /opt/evoke/checkout/cluster/install.sh /opt/evoke/venv
# KubeRay's operator and autoscaler use Ray's dashboard and its agent.
RUN /opt/evoke/venv/bin/pip install --no-cache-dir --constraint /opt/evoke/checkout/constraints.txt 'ray[default]'
# KubeRay starts Ray in a login shell, which resets PATH.
RUN echo 'PATH=/opt/evoke/venv/bin:$PATH' > /etc/profile.d/evoke.sh

# cluster/start.sh explains these.
ENV PATH=/opt/evoke/venv/bin:$PATH \
    RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 GRPC_ENABLE_FORK_SUPPORT=0 \
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=5
# GKE mounts the driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV EVOKE_DATA_DIR=/var/lib/evoke/data HF_HOME=/var/lib/evoke/models
VOLUME /var/lib/evoke
CMD ["evoke", "--help"]
