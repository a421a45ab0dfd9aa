#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3.5-35b-a3b on npu-02. Its steps and flags are in shared/launch.sh.
export VIME_NODE=npu-02 VIME_NODE_ADDRESS=10.0.0.2
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/launch.sh" "$@"
