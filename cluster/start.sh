#!/usr/bin/env bash
# Starts Ray on this node, with the given arguments of `ray start`. Run it with the virtual environment active.
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
export RAY_worker_niceness=0
# gRPC's fork handlers sometimes crash the process that Ray Client forks for a connection (Ray issue 63202).
export GRPC_ENABLE_FORK_SUPPORT=0
# The head gives a node up after about 15 seconds of silence; Ray's default is a minute.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=5

ray stop
ulimit -n "$(ulimit -Hn)" || true
ray start --disable-usage-stats "$@"
