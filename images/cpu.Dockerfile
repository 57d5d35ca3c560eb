# kfvision without CUDA or DALI. From the repository's root:
#   docker build -f images/cpu.Dockerfile -t kfvision:VERSION-cpu .
ARG BASE=docker.io/library/python:3.11-slim-bookworm

# A stage of its own, so that only a change to the dependencies or the lock rebuilds their layer.
FROM ${BASE} AS package
WORKDIR /usr/src/kfvision
COPY images/install.sh pyproject.toml requirements.lock LICENSE README.md ./
COPY components components
COPY pipelines pipelines
RUN --mount=type=secret,id=pip,target=/etc/pip.conf sh install.sh package cpu

FROM ${BASE}

# Empty: torch and torchvision come from the same index as the rest.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu

WORKDIR /usr/src/kfvision
COPY images/install.sh requirements.lock ./
COPY --from=package /usr/src/kfvision/dependencies.txt ./
RUN --mount=type=secret,id=pip,target=/etc/pip.conf sh install.sh environment

COPY --from=package /usr/src/kfvision/dist ./
RUN /opt/venv/bin/pip install --no-cache-dir --no-index --no-deps kfvision-*.whl

# torch asks for the user's name, which a uid without a passwd entry has only through USER or LOGNAME.
ENV PATH=/opt/venv/bin:${PATH} HOME=/tmp USER=kfvision LOGNAME=kfvision PYTHONUNBUFFERED=1
WORKDIR /tmp
USER 1000
ENTRYPOINT []
CMD ["kfvision", "--help"]
