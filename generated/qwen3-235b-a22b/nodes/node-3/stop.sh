#!/usr/bin/env bash
# Written by vime from the spec. Stops qwen3-235b-a22b on node-3. Its steps and flags are in shared/stop.sh.
export VIME_NODE=node-3
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/stop.sh" "$@"
