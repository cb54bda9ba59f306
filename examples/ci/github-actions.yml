# For .github/workflows/. The runner must have sluice and gh, and reach the server.
# It takes the policy from policy/ and the scripts from ci/. Each secret is a file from "sluice tokens create --output".
name: firewall
on:
  pull_request: {types: [opened, synchronize, labeled, unlabeled]}
  push: {branches: [main]}
jobs:
  plan:
    if: github.event_name == 'pull_request'
    runs-on: self-hosted
    permissions: {contents: read, pull-requests: write}
    steps:
      - uses: actions/checkout@v4
      - env:
          CONTEXT: ${{ secrets.SLUICE_PLAN }}
          APPROVED: ${{ contains(github.event.pull_request.labels.*.name, 'opens-approved') }}
        run: |
          export SLUICE_CONTEXT="$RUNNER_TEMP/context.json"
          (umask 077; printf %s "$CONTEXT" >"$SLUICE_CONTEXT")
          ci/plan.sh policy
      - if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh pr comment ${{ github.event.number }} --body-file comment.md
  apply:
    if: github.event_name == 'push'
    runs-on: self-hosted
    concurrency: firewall
    steps:
      - uses: actions/checkout@v4
      - env:
          CONTEXT: ${{ secrets.SLUICE_APPLY }}
        run: |
          export SLUICE_CONTEXT="$RUNNER_TEMP/context.json"
          (umask 077; printf %s "$CONTEXT" >"$SLUICE_CONTEXT")
          ci/apply.sh policy
