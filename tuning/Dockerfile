# From the root of the repository:
#   docker build -f tuning/Dockerfile -t spool .
#   docker run -p 127.0.0.1:9092:9092 \
#       -e KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://localhost:9092 -v spool:/var/lib/spool spool

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local --target-dir /tmp/build && rm -r /tmp/build

FROM debian:bookworm-slim
# The user has the id of the one in Kafka's image, so that a volume's owner can stay.
RUN useradd --uid 1000 --user-group --home-dir /var/lib/spool --shell /usr/sbin/nologin spool \
    && install -d -o spool -g spool /var/lib/spool \
    && mkdir /etc/spool \
    && echo log.dirs=/var/lib/spool >/etc/spool/server.properties
COPY --from=build /usr/local/bin/spool /usr/local/bin/spool
USER 1000:1000
WORKDIR /var/lib/spool
VOLUME /var/lib/spool
EXPOSE 9092
ENTRYPOINT ["spool"]
# Mount a file of your own over this one, or set KAFKA_* variables, which win over it.
CMD ["serve", "/etc/spool/server.properties"]
