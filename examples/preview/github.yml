# A workflow for every pull request from a branch of the repository. It needs a runner that has
# borough and reaches the cluster, and the secret PREVIEW_KUBECONFIG, with a token of the account in
# reader.yaml. It runs the branch's code, so it can write nothing; github-comment.yml posts the result.
name: preview
on: pull_request
permissions:
  contents: read
jobs:
  preview:
    if: ${{ github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: self-hosted
    steps:
    - uses: actions/checkout@v4
      with:
        fetch-depth: 0
        persist-credentials: false
    - name: Preview
      env:
        LOGIN: ${{ secrets.PREVIEW_KUBECONFIG }}
        TARGET: ${{ github.event.pull_request.base.sha }}
      run: |
        export KUBECONFIG=$RUNNER_TEMP/kubeconfig
        printenv LOGIN > "$KUBECONFIG"
        ./preview.sh "$TARGET" deploy -n team-a > preview.md
    - uses: actions/upload-artifact@v4
      if: ${{ !cancelled() }}
      with:
        name: preview
        path: preview.md
