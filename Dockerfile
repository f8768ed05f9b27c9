# The image of `cargo xtask image`, for those who have Docker. Change the two together.

# From version 2.34, a static glibc resolves names with no shared library.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN RUSTC_WORKSPACE_WRAPPER=/src/crates/xtask/static-rustc.sh \
    cargo build --locked --release --package borough --package borough-plane --bins
RUN install -D target/release/borough /image/usr/local/bin/borough \
    && install -D target/release/borough-plane /image/usr/local/bin/borough-plane \
    && install -D target/release/borough-proxy /image/usr/local/bin/borough-proxy \
    && install -D target/release/borough-launcher /image/usr/local/bin/borough-launcher \
    && install -D -m 644 LICENSE /image/usr/share/doc/borough/LICENSE \
    && install -d -m 1777 /image/tmp \
    && install -d /image/etc \
    && echo 'hosts: files dns' > /image/etc/nsswitch.conf

FROM scratch
COPY --from=build /image /
LABEL org.opencontainers.image.title="Borough" \
      org.opencontainers.image.description="A service mesh for tenants of a shared Kubernetes cluster" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="0.1.0"
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/borough"]
