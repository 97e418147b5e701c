#!/usr/bin/env bash
# Usage: [DOCKER_HOST=...] rootfs-build.sh STATE_DIR
# A Debian base image with python3, built from packages so that no image registry is needed.
# With DOCKER_HOST set (see docker-up.sh) it is also loaded into that daemon.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
claim rootfs
IMAGE=gpu-experiment-test:bookworm

if [[ ! -d $STATE/rootfs ]]; then
    need mmdebstrap
    rm -rf --one-file-system "$STATE/partial"
    # The mount namespace keeps an interrupted build from leaving /proc and /dev mounted.
    # Skipping fsync saves much of the time, and an unfinished tree is discarded anyway.
    unshare --mount mmdebstrap --mode=root --variant=apt --format=directory \
        --include=python3,python3-pip,python-is-python3 --dpkgopt=force-unsafe-io \
        bookworm "$STATE/partial" >"$STATE/build.log" 2>&1 || die "see $STATE/build.log"
    mv "$STATE/partial" "$STATE/rootfs"
fi

exports=("TESTBED_ROOTFS=$STATE/rootfs")
if [[ -n ${DOCKER_HOST:-} ]]; then
    docker image inspect "$IMAGE" &>/dev/null ||
        tar -C "$STATE/rootfs" --numeric-owner -c . | docker import --change 'CMD ["/bin/bash"]' - "$IMAGE" >&2
    exports+=("TESTBED_IMAGE=$IMAGE")
fi
emit "${exports[@]}"
