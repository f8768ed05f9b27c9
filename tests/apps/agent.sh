#!/bin/sh
# Runs a test's scripts as children of the container's own command, which `kubectl exec` cannot do.
#   agent.sh serve         is that command
#   agent.sh run SCRIPT    hands it a script, and passes on the script's output and status
set -u
JOBS=/tmp/jobs

if [ "$1" = serve ]; then
  mkfifo $JOBS
  # Open for writing too, so that it never reads an end.
  while read -r job; do
    (
      sh "$job/script" </dev/null >"$job/stdout" 2>"$job/stderr"
      echo $? >"$job/status"
    ) &
  done <>$JOBS
else
  [ -p $JOBS ] || exit 1
  job=$(mktemp -d)
  printf '%s\n' "$2" >"$job/script"
  mkfifo "$job/status"
  echo "$job" >$JOBS
  read -r status <"$job/status"
  cat "$job/stdout"
  cat "$job/stderr" >&2
  exit "$status"
fi
