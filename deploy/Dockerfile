# From the repository's root: docker build -f deploy/Dockerfile -t reach-workers .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG EXTRAS=postgres,mysql,openai,anthropic,gemini,bedrock,mistral,otel
WORKDIR /source
COPY LICENSE README.md pyproject.toml requirements.lock ./
COPY reach_workers reach_workers
COPY registry registry
RUN python -m venv /opt/reach \
    && /opt/reach/bin/pip install --no-cache-dir --constraint requirements.lock ".[${EXTRAS}]"

FROM ${BASE}
# A killed sandbox orphans the programs that it started, and process 1 has to reap them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp reach
COPY --from=build /opt/reach /opt/reach
WORKDIR /app
COPY registry registry
# Everything that is written goes under /tmp, so the rest may be mounted read-only.
ENV PATH=/opt/reach/bin:$PATH HOME=/tmp REACH_HOME=/tmp/reach PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8000 9464
ENTRYPOINT ["tini", "--", "reach"]
CMD ["worker"]
