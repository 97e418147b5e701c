#!/usr/bin/env bash
# Usage: podman-down.sh STATE_DIR
# Removes all containers and stops the service.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
[[ -d $STATE ]] || exit 0
claim podman

if running; then
    export DOCKER_HOST=unix://$STATE/podman.sock
    # Ending the namespace ends them too, but would leave their cgroups behind.
    docker ps --all --quiet | xargs -r docker rm --force >/dev/null || true
fi
stop
