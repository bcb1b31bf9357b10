#!/bin/sh
# Register every site's public key, once.
set -eu
cd "$(dirname "$0")"
export FLWR_HOME="$PWD" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
flwr supernode register site-0.pub federation
