# Any Debian or Ubuntu image with Python 3.10 or later and its venv module will do.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/casi && /opt/casi/bin/pip install --no-cache-dir /source

FROM ${BASE}
COPY --from=build /opt/casi /opt/casi
# Model libraries want a user with a name and a home, and /tmp is all that may be writable.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home casi
# A container's loopback is out of reach, so the server listens on every interface. It then
# refuses to start without TLS and a check on callers, unless it is given CASI_INSECURE.
ENV PATH=/opt/casi/bin:$PATH \
    CASI_HOST=0.0.0.0 \
    CASI_METRICS_HOST=0.0.0.0 \
    CASI_HEALTH_PORT=50052
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-m", "casi_server.healthcheck"]
ENTRYPOINT ["casi-server"]
