#!/usr/bin/env bash
# Written by vime from the spec. Tests node-10 with a miniature of qwen3-235b-a22b. Its steps and flags are in shared/rehearse.sh.
export VIME_NODE=node-10
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/rehearse.sh" "$@"
