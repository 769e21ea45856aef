#!/usr/bin/env bash
# Runs a step and says how long it took. Usage: timed.sh LABEL COMMAND...
set -uo pipefail
echo "== $1"
"${@:2}"
status=$?
((status == 0)) && verdict=ok || verdict=FAILED
echo "== $1: $verdict after $SECONDS s"
exit $status
