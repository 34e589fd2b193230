# docker build -t warmpod:0.1.0 .                          router, indexer, sidecar, and the timed worker
# docker build -t warmpod:0.1.0-worker --target worker .   the same with torch
#
# tests/charts/test_images.py runs these steps without Docker, and knows only the instructions that are used here.

FROM python:3.11-bookworm AS build
ENV PATH=/opt/warmpod/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY . /src
RUN python -m venv /opt/warmpod
RUN pip install /src
# A failed compilation would otherwise leave a working, but much slower, image.
RUN python -c "from warmpod_indexer.keys import NATIVE; assert NATIVE, 'the native module was not built'"

FROM build AS build-worker
# PyPI's torch is built for CUDA. For a far smaller image without it:
#   --build-arg TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
ARG TORCH=torch
RUN pip install $TORCH
RUN pip install "/src[torch]"

FROM python:3.11-slim-bookworm AS runtime
# Downloads are all that warmpod writes. They go under $HOME, so any user will do.
ENV PATH=/opt/warmpod/bin:$PATH HOME=/tmp USER=warmpod PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["warmpod"]

FROM runtime AS worker
COPY --from=build-worker /opt/warmpod /opt/warmpod

FROM runtime AS slim
COPY --from=build /opt/warmpod /opt/warmpod
