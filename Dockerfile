# docker build -t reflexd .                      for CPUs
# docker build -t reflexd:cuda --target cuda .   for NVIDIA GPUs as well
#
# An image listens on all interfaces, so it starts only with --tokens,
# --tls-client-ca or --allow-anonymous. See docs/kubernetes.md.

FROM nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04 AS build-cuda
WORKDIR /src
COPY . .
RUN ./dev build && tools/stage-image /out \
    && test -e /out/files/lib/libreflexd_cuda.so

FROM nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04 AS cuda
COPY --from=build-cuda /out/packages /tmp/packages
RUN apt-get update \
    && xargs -a /tmp/packages apt-get install -y --no-install-recommends \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /var/lib/reflexd
COPY --from=build-cuda /out/files /usr/local
USER 10001:10001
ENV REFLEXD_LISTEN=0.0.0.0:50051 \
    REFLEXD_HEALTH_LISTEN=0.0.0.0:50052 \
    REFLEXD_METRICS_LISTEN=0.0.0.0:9464 \
    REFLEXD_DATA_DIR=/var/lib/reflexd
VOLUME /var/lib/reflexd
EXPOSE 50051 50052 9464
ENTRYPOINT ["reflexd"]

FROM debian:12-slim AS build-cpu
WORKDIR /src
COPY . .
RUN ./dev build && tools/stage-image /out

FROM debian:12-slim AS cpu
COPY --from=build-cpu /out/packages /tmp/packages
RUN apt-get update \
    && xargs -a /tmp/packages apt-get install -y --no-install-recommends \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /var/lib/reflexd
COPY --from=build-cpu /out/files /usr/local
USER 10001:10001
ENV REFLEXD_LISTEN=0.0.0.0:50051 \
    REFLEXD_HEALTH_LISTEN=0.0.0.0:50052 \
    REFLEXD_METRICS_LISTEN=0.0.0.0:9464 \
    REFLEXD_DATA_DIR=/var/lib/reflexd
VOLUME /var/lib/reflexd
EXPOSE 50051 50052 9464
ENTRYPOINT ["reflexd"]
