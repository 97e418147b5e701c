#!/usr/bin/env bash
# Usage: [TESTBED_PODMAN=PROGRAM] podman-up.sh STATE_DIR
# A private Podman service with no network. Its CDI specifications are the files in STATE_DIR/cdi.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
claim podman

if running && [[ -s $STATE/env ]]; then exec cat "$STATE/env"; fi
need podman catatonit tini
stop
trap stop EXIT

mkdir -p "$STATE/cdi"
cat >"$STATE/containers.conf" <<CONF
[containers]
netns = "none"
default_ulimits = []
[network]
network_config_dir = "$STATE/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
CONF
box_up --net
# Podman keeps state in these folders whatever its options say.
for folder in /run /var/lib /dev/shm; do in_box mount -t tmpfs none $folder; done
in_box mount --bind --mkdir "$STATE/cdi" /run/cdi
spawn podman env "CONTAINERS_CONF=$STATE/containers.conf" "${TESTBED_PODMAN:-podman}" --root "$STATE/data" \
    system service --time=0 "unix://$STATE/podman.sock"
wait_for 60 podman docker --host "unix://$STATE/podman.sock" version

trap - EXIT
emit "DOCKER_HOST=unix://$STATE/podman.sock"
