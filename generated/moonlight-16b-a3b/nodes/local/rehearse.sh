#!/usr/bin/env bash
# Written by vime from the spec. Tests local with a miniature of moonlight-16b-a3b. Its steps and flags are in shared/rehearse.sh.
export VIME_NODE=local
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/rehearse.sh" "$@"
