#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3.5-35b-a3b on npu-01, in its container. Its steps and flags are in shared/docker.sh.
export VIME_NODE=npu-01
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/docker.sh" "$@"
