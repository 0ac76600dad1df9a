# Build from the repository's root: docker build -f docker/Dockerfile -t finetune .
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# Numba's kernels share PyTorch's OpenMP threads through libgomp1.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home finetune \
    && install -d -o finetune -m 700 /data \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

ARG DEVICE=cpu
COPY constraints.txt /src/
RUN case "$DEVICE" in \
        cpu) source="--extra-index-url https://download.pytorch.org/whl/cpu" ;; \
        cuda) source="" ;; \
        *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac \
    && pip install $source --constraint /src/constraints.txt torch

COPY pyproject.toml README.md /src/
COPY app /src/app
COPY finetune /src/finetune
COPY model_cards /src/model_cards
RUN pip install --constraint /src/constraints.txt /src

# Everything is written to the volume, so the root may be read-only. That includes the kernels, which are compiled
# for the host's CPU at the first start.
ENV FINETUNE_HOME=/data FINETUNE_HOST=0.0.0.0 FINETUNE_PORT=8000 FINETUNE_DEVICE=$DEVICE \
    NUMBA_CACHE_DIR=/data/cache/kernels XDG_CACHE_HOME=/data/cache TMPDIR=/data/work
USER finetune
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The empty ProxyHandler makes the request ignore HTTP_PROXY.
HEALTHCHECK --start-period=60s CMD ["python", "-c", \
    "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:' + os.environ['FINETUNE_PORT'] + '/health')"]
ENTRYPOINT ["finetune"]
CMD ["serve"]
