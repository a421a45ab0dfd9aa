#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-235b-a22b on node-3, in its container. Its steps and flags are in shared/docker.sh.
export VIME_NODE=node-3
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/docker.sh" "$@"
