# Copy to .github/workflows/, and put in your command. docs/ci.md lists the settings that keep forks off your runners.
name: Performance gate

# Only this trigger: the others that a pull request can fire have the repository's secrets, and need no approval.
on: pull_request

permissions:
  contents: read

concurrency:
  group: paceline-pull-request-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  gate:
    name: Against ${{ github.base_ref }}
    # A fork's pull request is skipped. A fork can edit this file, so the repository's settings must guard the runner too.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      # The pull request, merged into its base branch, and both parents of that merge.
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          repository: ${{ vars.PACELINE_REPOSITORY }}
          ref: ${{ vars.PACELINE_REF }}
          path: .paceline
          persist-credentials: false
      - name: Keep Paceline's checkout out of the project's source
        run: mkdir -p .git/info && echo /.paceline/ >>.git/info/exclude
      # The command runs on the `python` on PATH. Add a step here that puts your environment there.
      - uses: ./.paceline
        with:
          command: python train.py
          # The base branch as it was merged, even if it has moved on since.
          against: HEAD^1
          set: gate.budget=30m
          timeout-minutes: 60
