# A CPU image:  docker build -t reflexd .
#   docker run -p 127.0.0.1:50051:50051 -v "$PWD:/models:ro" reflexd \
#     --model hover=/models/policy.h5

FROM debian:12-slim AS build
COPY . /src
RUN /src/dev build && strip /src/build/bin/reflexd /src/build/bin/reflexctl

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
       libarchive13 libgrpc++1.51 libhdf5-103-1 libhwy1 libonnx1 \
       libprometheus-cpp-pull1.0 libspdlog1.10 libsqlite3-0 libxxhash0 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /var/lib/reflexd
COPY --from=build /src/build/bin/reflexd /src/build/bin/reflexctl /usr/local/bin/
USER 10001:10001
ENV REFLEXD_LISTEN=0.0.0.0:50051 \
    REFLEXD_METRICS_LISTEN=0.0.0.0:9464 \
    REFLEXD_DATA_DIR=/var/lib/reflexd
EXPOSE 50051 9464
ENTRYPOINT ["reflexd"]
