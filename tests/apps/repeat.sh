#!/bin/sh
# Runs each argument as a command 450 times, with a pause of three seconds. Each run logs one line: the command's
# place among the arguments, and what it printed.
place=0
for command in "$@"; do
  for _ in $(seq 450); do
    printf '%s %s\n' $place "$(timeout 10 sh -c "exec $command" 2>&1 | tr '\n' ' ')"
    sleep 3
  done &
  place=$((place + 1))
done
wait
