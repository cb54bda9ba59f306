# The server, alone in an image and without root. See docs/install.md.
ARG GO_IMAGE=golang:1.26
FROM ${GO_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY internal internal
ARG VERSION=
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X sluice/internal/cli.release=${VERSION}" -o /image/usr/bin/sluice ./cmd/sluice \
 && mkdir -p /image/etc/ssl/certs /empty \
 && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/

FROM scratch
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /empty /data
USER 65532:65532
ENV PATH=/usr/bin SLUICE_CONTEXT=/data/admin.json
VOLUME /data
EXPOSE 7443
ENTRYPOINT ["sluice", "serve", "--data", "/data"]
