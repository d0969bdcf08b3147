# docker build -t reflexd .                      for CPUs
# docker build -t reflexd:cuda --target cuda .   for NVIDIA GPUs as well
#
# An image listens on all interfaces, so it starts only with --tokens,
# --tls-client-ca or --allow-anonymous. See docs/install.md. Add
# --websocket-listen=0.0.0.0:8000 for openpi's clients.

FROM mambaorg/micromamba:2.3.2 AS micromamba

FROM nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04 AS build-cuda
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /src
COPY . .
# The portable build does not look in /usr/include, where cuDNN's headers are.
RUN find /usr/include -name 'cudnn*.h' -exec cp -L -t /usr/local/cuda/include {} + \
    && ./dev package archive \
    && packaging/image-root build/reflexd-*.tar.gz /out \
    && test -e /out/opt/reflexd/lib/libreflexd_cuda.so \
    && mkdir /empty

FROM nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04 AS cuda
COPY --from=build-cuda /out /
COPY --from=build-cuda --chown=10001:10001 /empty /var/lib/reflexd
USER 10001:10001
ENV REFLEXD_LISTEN=0.0.0.0:50051 \
    REFLEXD_HEALTH_LISTEN=0.0.0.0:50052 \
    REFLEXD_METRICS_LISTEN=0.0.0.0:9464 \
    REFLEXD_DATA_DIR=/var/lib/reflexd
VOLUME /var/lib/reflexd
EXPOSE 50051 50052 9464 8000
HEALTHCHECK --interval=10s --start-period=2m \
    CMD ["reflexctl", "health", "--server=127.0.0.1:50052"]
ENTRYPOINT ["reflexd"]

FROM debian:12-slim AS build-cpu
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# A compiler cache that is mounted here fits only the path that it was filled at.
ARG CHECKOUT=/src
WORKDIR $CHECKOUT
COPY . .
RUN ./dev package archive \
    && packaging/image-root build/reflexd-*.tar.gz /out --with-system \
    && mkdir /empty

FROM scratch AS cpu
COPY --from=build-cpu /out /
COPY --from=build-cpu --chown=10001:10001 /empty /var/lib/reflexd
USER 10001:10001
ENV REFLEXD_LISTEN=0.0.0.0:50051 \
    REFLEXD_HEALTH_LISTEN=0.0.0.0:50052 \
    REFLEXD_METRICS_LISTEN=0.0.0.0:9464 \
    REFLEXD_DATA_DIR=/var/lib/reflexd
VOLUME /var/lib/reflexd
EXPOSE 50051 50052 9464 8000
HEALTHCHECK --interval=10s --start-period=2m \
    CMD ["reflexctl", "health", "--server=127.0.0.1:50052"]
ENTRYPOINT ["reflexd"]
