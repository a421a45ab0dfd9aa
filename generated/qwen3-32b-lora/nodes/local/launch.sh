#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-32b-lora on local. Its steps and flags are in shared/launch.sh.
export VIME_NODE=local VIME_NODE_ADDRESS=127.0.0.1
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/launch.sh" "$@"
