# Build from the root of the checkout:  docker build -f docker/Dockerfile -t halfcheck .
# For NVIDIA GPUs add:                  --build-arg VARIANT=cuda

# Any glibc image with useradd, Python 3.11 or newer and its venv module.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG VARIANT=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml constraints.txt docker/requirements.py ./

# The dependencies get a layer of their own, so a change of code does not install them again.
# Behind a proxy that signs with its own authority, pass --secret id=certificates,src=BUNDLE.pem
RUN --mount=type=secret,id=certificates \
    if [ -s /run/secrets/certificates ]; then export PIP_CERT=/run/secrets/certificates; fi \
    && python3 -m venv /opt/builder \
    && /opt/builder/bin/pip install -c constraints.txt hatchling \
    && python3 -m venv --without-pip /opt/halfcheck \
    && python3 requirements.py "$VARIANT" > requirements.txt \
    && /opt/builder/bin/pip --python /opt/halfcheck/bin/python install -c constraints.txt -r requirements.txt

COPY README.md ./
COPY gpu gpu
COPY rewrites rewrites
COPY service service
RUN /opt/builder/bin/hatchling build -t wheel \
    && /opt/builder/bin/pip --python /opt/halfcheck/bin/python install --no-deps --no-index dist/*.whl

FROM ${BASE}
RUN useradd --uid 10001 --user-group --create-home halfcheck \
    && install -d -o halfcheck -g halfcheck /data /work
COPY --from=build /opt/halfcheck /opt/halfcheck

# Inside a container the server must listen on every interface; it then refuses to start without a token.
ENV PATH=/opt/halfcheck/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HALFCHECK_DATA_DIR=/data \
    HALFCHECK_HOST=0.0.0.0 \
    HALFCHECK_PORT=8000
USER 10001:10001
WORKDIR /work
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s CMD ["python", "-c", \
    "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['HALFCHECK_PORT'])); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["halfcheck"]
CMD ["serve"]
