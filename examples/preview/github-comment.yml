# Posts the result of github.yml. GitHub runs it as the default branch has it, with no checkout.
name: preview comment
on:
  workflow_run:
    workflows: [preview]
    types: [completed]
permissions:
  actions: read
  pull-requests: write
jobs:
  comment:
    if: ${{ github.event.workflow_run.head_repository.full_name == github.repository }}
    runs-on: ubuntu-latest
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN: ${{ github.event.workflow_run.id }}
      NUMBER: ${{ github.event.workflow_run.pull_requests[0].number }}
    steps:
    - run: |
        gh run download "$RUN" --name preview
        gh pr comment "$NUMBER" --body-file preview.md --edit-last --create-if-none
