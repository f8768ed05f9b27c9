#!/bin/sh
# Runs each argument as a command 900 times, with a second's pause. Each run logs one line: the command's
# place among the arguments, and what it printed.
place=0
for command in "$@"; do
  for _ in $(seq 900); do
    printf '%s %s\n' $place "$(timeout 10 sh -c "exec $command" 2>&1 | tr '\n' ' ')"
    sleep 1
  done &
  place=$((place + 1))
done
wait
