#!/usr/bin/env bash
# Written by vime from the spec. Tests npu-01 with a miniature of qwen3.5-35b-a3b. Its steps and flags are in shared/rehearse.sh.
export VIME_NODE=npu-01
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/rehearse.sh" "$@"
