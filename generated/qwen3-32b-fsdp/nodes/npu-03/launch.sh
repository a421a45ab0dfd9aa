#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-32b-fsdp on npu-03. Its steps and flags are in shared/launch.sh.
export VIME_NODE=npu-03 VIME_NODE_ADDRESS=10.0.0.3
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/launch.sh" "$@"
