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
# Programs that your tools or MCP servers start, such as git.
ARG APT_PACKAGES=
WORKDIR /app
# The pattern makes the file optional. Copied alone, it keeps the next steps cached while the registry changes.
COPY registry/packages.loc[k] registry/
# A killed sandbox orphans the programs that it started, and process 1 has to reap them.
RUN apt-get update \
    && node=$(if grep -qs '"launcher": "npx"' registry/packages.lock; then echo nodejs npm; fi) \
    && apt-get install --yes --no-install-recommends tini $node ${APT_PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp reach \
    && install --directory --owner reach --group reach --mode 700 /files
COPY --from=build /opt/reach /opt/reach
ARG REACH_UNCONFINED=
# The packages of npx and uvx servers. The two optional secrets name private indexes, and stay out of the image.
RUN --mount=type=secret,id=npmrc,target=/root/.npmrc --mount=type=secret,id=pip,target=/etc/pip.conf \
    /opt/reach/bin/reach install --locked
COPY registry registry
# Everything that is written goes under /tmp, so the rest may be mounted read-only.
ENV PATH=/opt/reach/bin:$PATH HOME=/tmp REACH_HOME=/tmp/reach PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8000 9464
ENTRYPOINT ["tini", "--", "reach"]
CMD ["worker"]
