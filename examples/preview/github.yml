# A workflow for every pull request. It needs a runner that has borough and reaches the cluster, and
# the secret PREVIEW_KUBECONFIG, with a token of the account in reader.yaml.
name: preview
on: pull_request
permissions:
  contents: read
  pull-requests: write
jobs:
  preview:
    runs-on: self-hosted
    steps:
    - uses: actions/checkout@v4
      with:
        fetch-depth: 0
    - name: Preview
      env:
        LOGIN: ${{ secrets.PREVIEW_KUBECONFIG }}
        TARGET: ${{ github.event.pull_request.base.sha }}
      run: |
        export KUBECONFIG=$RUNNER_TEMP/kubeconfig
        printenv LOGIN > "$KUBECONFIG"
        ./preview.sh "$TARGET" deploy -n team-a > preview.md
    - name: Comment
      if: ${{ !cancelled() }}
      env:
        GH_TOKEN: ${{ github.token }}
        NUMBER: ${{ github.event.number }}
      run: gh pr comment "$NUMBER" --body-file preview.md --edit-last --create-if-none
