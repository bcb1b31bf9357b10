#!/bin/sh
# Start the SuperLink. Set BIND to listen on another address, such as 0.0.0.0 behind NAT.
set -eu
cd "$(dirname "$0")"
export FLWR_HOME="$PWD" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
exec flower-superlink --host "${BIND:-127.0.0.1}" --port 8000 \
  --ssl-ca-certfile "$PWD/ca.crt" --ssl-certfile "$PWD/server.pem" \
  --ssl-keyfile "$PWD/server.key" --enable-supernode-auth --database "$PWD/state.db" \
  --disable-runtime-dependency-installation
