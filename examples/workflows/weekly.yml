# Copy to .github/workflows/. docs/ci.md lists what to set up.
name: Weekly performance gate

on:
  schedule:
    # On Sunday, when the nightly gate rests.
    - cron: "43 2 * * 0"
  workflow_dispatch:
    inputs:
      set:
        description: A change to the spec, as KEY.PATH=VALUE
        default: ""

permissions:
  contents: read

# Shared with the nightly gate: one waits for the other's nodes, and neither cancels a gate that is running.
concurrency:
  group: paceline-nodes
  cancel-in-progress: false

jobs:
  gate:
    runs-on: [self-hosted, linux]
    # Without this, GitHub ends the job after 360 minutes.
    timeout-minutes: 510
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          repository: ${{ vars.PACELINE_REPOSITORY }}
          ref: ${{ vars.PACELINE_REF }}
          path: .paceline
          persist-credentials: false
      - uses: ./.paceline
        env:
          GATE_NOTIFY_URL: ${{ secrets.GATE_NOTIFY_URL }}
        with:
          spec: ci/gate.yaml
          set: |
            workloads=[llama-3.1-405b-maxtext]
            cluster.nodes=4
            gate.budget=8h
            cluster.queue_wait=3h
            ${{ inputs.set }}
          timeout-minutes: 510
