# The image of every pod. From the repository's root:
#   docker build -f k8s/Dockerfile -t maskllm:cuda .
#   docker build -f k8s/Dockerfile -t maskllm:cpu --build-arg TORCH_BUILD=cpu .
ARG TORCH_BUILD=cuda

# The toolkit's image, since vLLM compiles some of its kernels at run time.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
ENV EXTRAS="[vllm]"

FROM ubuntu:24.04 AS cpu
ENV EXTRAS=""

FROM ${TORCH_BUILD}
ARG TORCH_BUILD
ENV PATH=/opt/maskllm/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# Triton needs a C compiler and Python's headers at run time; KubeRay's probes need bash and wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/maskllm/source
COPY scripts/venv.sh scripts/
RUN bash scripts/venv.sh /opt/maskllm/venv

COPY pyproject.toml README.md LICENSE ./
COPY maskllm maskllm
COPY ray_jobs ray_jobs
COPY recipes recipes
COPY serve serve
COPY scripts/demo_text.py scripts/
# Ray's version is the `rayVersion` of base/cluster.yaml.
RUN pip install ".${EXTRAS}" ray==2.61.0 && python scripts/demo_text.py /opt/maskllm/demo.txt

# Ubuntu's own unprivileged user, by number so that Kubernetes can check runAsNonRoot.
USER 1000:1000
WORKDIR /home/ubuntu
CMD ["maskllm", "doctor"]
