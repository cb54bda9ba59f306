#!/bin/sh
# Applies a policy, unless someone else changes the fleet between the plan and the apply.
set -eu
revision=$(sluice status --json | sed -n 's/^  "revision": \([0-9]*\),$/\1/p')
sluice plan "$1"
sluice apply "$1" --yes --wait --timeout 10m --if-revision "$revision" --message "${COMMIT:-$(git log -1 --format='%h %s')}"
