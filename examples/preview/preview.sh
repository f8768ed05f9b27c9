#!/usr/bin/env bash
# Prints a merge request comment on what a branch would change in the cluster. Run it at the root of
# a checkout. It fails only if the change would, or if the preview could not be made.
#
#   preview.sh TARGET-COMMIT FOLDER [FLAG-OF-PREVIEW...]
set -euo pipefail
target=$1 folder=$2

base=$(mktemp -d)
trap 'rm -rf "$base"' EXIT
# Either side may lack the folder.
mkdir -p "$folder" "$base/$folder"
files=$(git ls-tree --name-only "$target" -- "$folder")
if [[ -n $files ]]; then
  git archive "$target" -- "$folder" | tar -x -C "$base"
fi

status=0
borough preview -f "$folder" --base "$base/$folder" -o markdown "${@:3}" || status=$?
((status <= 1))
