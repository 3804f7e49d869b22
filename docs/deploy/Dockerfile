# Run "go mod vendor" first: the build fetches no modules.
FROM golang:1.26 AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 go build -mod=vendor -trimpath -o /out/notes . && mkdir /out/data

FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /out/notes /notes
COPY --from=build --chown=65532:65532 /out/data /data
USER 65532:65532

# Listeners are on loopback by default, where nothing outside the container reaches them.
ENV NOTES_HTTP_LISTEN=:8080
ENV NOTES_OPS_LISTEN=:8081
ENV NOTES_DB_STORE_DIR=/data
EXPOSE 8080 8081
VOLUME /data

# The start period is start.timeout.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["/notes", "probe", "ready"]
ENTRYPOINT ["/notes"]
