#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-32b-fsdp on npu-04, in its container. Its steps and flags are in shared/docker.sh.
export VIME_NODE=npu-04
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/docker.sh" "$@"
