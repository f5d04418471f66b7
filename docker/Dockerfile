ARG BASE_IMAGE=python:3.14-slim

# A stage of its own keeps the wheels out of the image.
FROM ${BASE_IMAGE} AS dependencies
# For a GPU, name one of PyTorch's CUDA indexes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG PIP_INDEX_URL=https://pypi.org/simple
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
COPY docker/wheels wheels
COPY pyproject.toml constraints.txt docker/scripts/requirements.py ./
# The base image's packages stay visible: a task gets its libraries that way, and a torch there is not fetched again.
RUN python -m venv --system-site-packages /opt/venv \
 && python requirements.py > requirements.txt \
 && if ls wheels/*.whl > /dev/null 2>&1; then \
      export PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels; \
    else \
      /opt/venv/bin/pip install --no-compile --no-deps --index-url "$TORCH_INDEX" -c constraints.txt torch; \
    fi \
 && /opt/venv/bin/pip install --no-compile -c constraints.txt -r requirements.txt \
 && rm -rf /opt/venv/lib/*/site-packages/torch/include /opt/venv/lib/*/site-packages/torch/test

FROM dependencies AS package
COPY pyproject.toml README.md LICENSE source/
COPY proto source/proto
COPY common source/common
COPY server source/server
COPY client source/client
COPY app source/app
RUN /opt/venv/bin/pip wheel --no-index --no-deps --no-build-isolation --wheel-dir /dist ./source

FROM ${BASE_IMAGE}
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /dist /opt/fedsieve/dist
COPY docker/scripts /opt/fedsieve
COPY docker/project /project
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# A new volume takes the owner of its mount point, so each of those is made here.
RUN pip install --no-index --no-deps --no-cache-dir /opt/fedsieve/dist/*.whl \
 && NUMBA_CACHE_DIR=/opt/fedsieve/kernels python /opt/fedsieve/warm_up.py \
 && chmod -R a+rX /opt/fedsieve /project \
 && useradd --uid 10001 --home-dir /tmp --no-create-home fedsieve \
 && install -d -o fedsieve -g fedsieve /runs /invite /state $(seq -f /invites/worker-%g 256)
USER 10001
ENV HOME=/tmp
WORKDIR /runs
ENTRYPOINT ["sh", "/opt/fedsieve/entrypoint.sh"]
CMD ["fedsieve", "--help"]
