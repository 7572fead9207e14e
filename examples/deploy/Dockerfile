# From the repository's root: docker build -f examples/deploy/Dockerfile -t lockstep .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
# The authorities are for links to other brokers over TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/lockstep /usr/local/bin/
COPY LICENSE-* src/page/vendor/*.LICENSE /usr/share/doc/lockstep/
RUN useradd --uid 10001 --home-dir /var/lib/lockstep --create-home lockstep
USER 10001
ENV LOCKSTEP_DATA_DIR=/var/lib/lockstep/data LOCKSTEP_AMQP_ADDR=0.0.0.0:5672 LOCKSTEP_HTTP_ADDR=0.0.0.0:15672
VOLUME /var/lib/lockstep
EXPOSE 5672 7672 15672
ENTRYPOINT ["lockstep"]
CMD ["serve"]
