#!/usr/bin/env bash
# Written by vime from the spec. Stops qwen3.5-35b-a3b on npu-01. Its steps and flags are in shared/stop.sh.
export VIME_NODE=npu-01
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/stop.sh" "$@"
