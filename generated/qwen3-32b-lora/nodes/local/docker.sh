#!/usr/bin/env bash
# Written by vime from the spec. Runs qwen3-32b-lora on local, in its container. Its steps and flags are in shared/docker.sh.
export VIME_NODE=local
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/docker.sh" "$@"
