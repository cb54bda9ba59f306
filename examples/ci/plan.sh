#!/bin/sh
# Writes what a policy would change to comment.md. A change that opens something needs APPROVED=true.
sluice plan "$1" --format markdown --exit-code >comment.md
status=$?
if [ "$status" -eq 3 ]; then
	[ "${APPROVED:-}" = true ] && exit 0
	echo "This change opens something, and needs approval: see comment.md." >&2
fi
exit "$status"
