#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-235b-a22b on node-12. Its steps and flags are in shared/launch.sh.
export VIME_NODE=node-12
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/launch.sh" "$@"
