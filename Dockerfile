# One image holds both services. It runs the consumer unless given another command.
FROM golang:1.26-alpine AS build
# The base image refuses to fetch the patch release that go.mod asks for.
ENV CGO_ENABLED=0 GOTOOLCHAIN=auto
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
# What --version prints, since the builder gets no git history.
ARG VERSION
RUN go build -trimpath -ldflags="-s -w -X github.com/sandmeter/sandmeter/internal/ops.version=$VERSION" -o /out/ ./cmd/consumer ./cmd/settler

# Alpine brings root certificates, and wget for the health checks.
FROM alpine:3.22
COPY --from=build /out/ /usr/local/bin/
USER 65532:65532
CMD ["consumer"]
