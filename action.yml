name: Paceline gate
description: Train a baseline and a candidate on the same nodes, and fail the job unless the verdict is a pass.

inputs:
  spec:
    description: The path of the spec. With `command` or `function`, none is needed.
    default: ""
  command:
    description: The program to gate, such as `python train.py`. It is split into words as a shell does, and nothing is expanded.
    default: ""
  function:
    description: A callable to time in place of a command, as FILE:NAME.
    default: ""
  against:
    description: The git ref that is the baseline. A branch, tag or commit that the checkout lacks is fetched from origin.
    default: ""
  set:
    description: Changes to the spec, one KEY.PATH=VALUE a line.
    default: ""
  timeout-minutes:
    description: The job's own timeout-minutes, which an action cannot see. A budget that does not fit is refused.
    default: "360"
  reserve-minutes:
    description: The part of the job's time that is kept for what comes before and after the budget, such as pulling images.
    default: "30"
  runs:
    description: The folder to make the run folder in. Slurm's nodes must see it.
    default: paceline-runs
  python:
    description: An interpreter that has Paceline. Without one, this version of Paceline is installed under `runs`.
    default: ""
  bundle:
    description: Whether to add bundle.zip, for `paceline replay`, to the run folder.
    default: "true"
  artifact:
    description: The name to upload the results under. Empty uploads nothing.
    default: paceline

outputs:
  verdict:
    description: pass, regression, inconclusive or invalid. Empty if the gate was refused or cancelled.
    value: ${{ steps.publish.outputs.verdict }}
  ratio:
    description: The candidate's throughput over the baseline's. Empty for a suite, or if nothing was measured.
    value: ${{ steps.publish.outputs.ratio }}
  run:
    description: The run folder.
    value: ${{ steps.prepare.outputs.run }}

# Inputs reach the scripts only through `env`: an expression inside `run` would be pasted into the shell's source.
runs:
  using: composite
  steps:
    - name: Prepare
      id: prepare
      shell: bash
      env:
        INPUT_RUNS: ${{ inputs.runs }}
        INPUT_PYTHON: ${{ inputs.python }}
      run: |
        if [[ $INPUT_RUNS$INPUT_PYTHON == *[$'\r\n']* ]]; then
          echo "::error::The inputs runs and python take one line each."
          exit 2
        fi
        mkdir -p -- "$INPUT_RUNS"
        runs=$(realpath -- "$INPUT_RUNS")
        # A self-hosted runner keeps its files, and an earlier result must never be published as this one.
        run=$(mktemp -u "$runs/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT-XXXXXX")
        python=$INPUT_PYTHON
        if [[ -z $python ]]; then
          python3 -m venv "$runs/.venv"
          python=$runs/.venv/bin/python
          # Every commit has the same version number.
          "$python" -m pip uninstall --quiet --yes paceline 2>/dev/null
          "$python" -m pip install --quiet "${GITHUB_ACTION_PATH}[notify]"
        fi
        printf 'run=%s\npython=%s\n' "$run" "$python" >>"$GITHUB_OUTPUT"

    - name: Check that the budget fits the job
      shell: bash
      env:
        PACELINE_PYTHON: ${{ steps.prepare.outputs.python }}
        INPUT_SPEC: ${{ inputs.spec }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_FUNCTION: ${{ inputs.function }}
        INPUT_SET: ${{ inputs.set }}
        INPUT_TIMEOUT: ${{ inputs.timeout-minutes }}
        INPUT_RESERVE: ${{ inputs.reserve-minutes }}
      run: |
        "$PACELINE_PYTHON" -P - <<'PYTHON'
        import math, os, shlex, sys
        from paceline.records.errors import InputError
        from paceline.spec.load import load_spec
        from paceline.spec.one_line import OneLine

        spec, changes, limit, reserve = (os.environ[f"INPUT_{name}"] for name in ("SPEC", "SET", "TIMEOUT", "RESERVE"))
        try:
            if not (limit.isdecimal() and reserve.isdecimal()):
                raise InputError(f"timeout-minutes and reserve-minutes are whole numbers, not {limit!r} and {reserve!r}.")
            try:
                command = shlex.split(os.environ["INPUT_COMMAND"].replace("\\\n", ""))
            except ValueError as error:
                raise InputError(f"The command cannot be split into words: {error}.") from None
            if operator := next((word for word in command if word in ("&&", "||", ";", "|", ">", "<")), None):
                raise InputError(f"No shell runs the command, so {operator} would be an argument. Write: sh -c '...'")
            program = OneLine(command, os.environ["INPUT_FUNCTION"] or None)
            if not (spec or program.is_given):
                raise InputError("Give the action a spec, a command or a function.")
            assignments = [line for line in changes.split("\n") if line.strip()]
            budget = load_spec(spec or None, assignments, program).spec.gate.budget
            if (needed := math.ceil(budget / 60) + int(reserve)) > int(limit):
                raise InputError(
                    f"gate.budget and reserve-minutes come to {needed} minutes, and GitHub ends this job after {limit}. "
                    f"Lower the budget, or set timeout-minutes to {needed} on both the job and this action."
                )
        except InputError as error:
            print("::error::" + str(error).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
            sys.exit(2)
        PYTHON

    - name: Find the baseline's ref
      id: ref
      shell: bash
      env:
        INPUT_SPEC: ${{ inputs.spec }}
        INPUT_AGAINST: ${{ inputs.against }}
      run: |
        use() { echo "against=$1" >>"$GITHUB_OUTPUT"; exit; }
        has() { git rev-parse --verify --quiet --end-of-options "$1^{commit}" >/dev/null; }
        if [[ -z $INPUT_AGAINST ]]; then use ""; fi
        if [[ $INPUT_AGAINST == *[$'\r\n']* ]]; then
          echo "::error::The input against takes one line."
          exit 2
        fi
        cd -- "$(dirname -- "${INPUT_SPEC:-.}")" || exit 2
        if ! shallow=$(git rev-parse --is-shallow-repository); then
          echo "::error::The input against needs a git repository. Run actions/checkout first, on a runner that has git."
          exit 2
        fi
        name=${INPUT_AGAINST#origin/}
        fetch() {
          local depth=()
          if [[ $shallow == true ]]; then depth=(--depth=1); fi
          [[ $name != HEAD ]] && git check-ref-format "refs/heads/$name" &&
            GIT_TERMINAL_PROMPT=0 git fetch --quiet --no-tags "${depth[@]}" -- origin "$1" 2>/dev/null
        }
        # A shallow checkout leaves other branches as an earlier job on this runner fetched them.
        if [[ $shallow == true ]] && fetch "+refs/heads/$name:refs/remotes/origin/$name"; then use "origin/$name"; fi
        if has "$INPUT_AGAINST"; then use "$INPUT_AGAINST"; fi
        if has "origin/$name"; then use "origin/$name"; fi
        if fetch "$name"; then use "$(git rev-parse 'FETCH_HEAD^{commit}')"; fi
        echo "::error::The checkout lacks the ref ${INPUT_AGAINST//%/%25}, and it could not be fetched from origin." \
          "Check its name, and give actions/checkout 'fetch-depth: 0'."
        exit 2

    - name: Run the gate
      shell: bash
      env:
        PACELINE_PYTHON: ${{ steps.prepare.outputs.python }}
        PACELINE_RUN: ${{ steps.prepare.outputs.run }}
        INPUT_SPEC: ${{ inputs.spec }}
        PACELINE_AGAINST: ${{ steps.ref.outputs.against }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_FUNCTION: ${{ inputs.function }}
        INPUT_SET: ${{ inputs.set }}
      run: |
        words=()
        while IFS= read -r line; do
          if [[ $line == *[![:space:]]* ]]; then words+=("--set=$line"); fi
        done <<<"${INPUT_SET-}"
        if [[ -n $PACELINE_AGAINST ]]; then words+=("--against=$PACELINE_AGAINST"); fi
        if [[ -n $INPUT_FUNCTION ]]; then words+=("--function=$INPUT_FUNCTION"); fi
        if [[ -n $INPUT_SPEC ]]; then words+=("${INPUT_SPEC/#-/./-}"); fi
        if [[ $INPUT_COMMAND == *[![:space:]]* ]]; then
          words+=(--)
          while IFS= read -r -d '' word; do words+=("$word"); done < <("$PACELINE_PYTHON" -P - <<'PYTHON'
        import os, shlex

        print(*shlex.split(os.environ["INPUT_COMMAND"].replace("\\\n", "")), sep="\0", end="\0")
        PYTHON
          )
        fi
        # On cancelling, the runner signals only the process that it started.
        exec "$PACELINE_PYTHON" -P -m paceline gate "--out=$PACELINE_RUN" "${words[@]}"

    - name: Free the nodes
      if: cancelled() && steps.prepare.outcome == 'success'
      continue-on-error: true
      shell: bash
      env:
        PACELINE_PYTHON: ${{ steps.prepare.outputs.python }}
        PACELINE_RUN: ${{ steps.prepare.outputs.run }}
      run: |
        if [[ -f $PACELINE_RUN/job.json ]]; then "$PACELINE_PYTHON" -P -m paceline cancel "$PACELINE_RUN"; fi

    - name: Publish the result
      id: publish
      if: always() && steps.prepare.outcome == 'success'
      continue-on-error: true
      shell: bash
      env:
        PACELINE_PYTHON: ${{ steps.prepare.outputs.python }}
        PACELINE_RUN: ${{ steps.prepare.outputs.run }}
      run: |
        if [[ ! -f $PACELINE_RUN/result.json ]]; then
          echo "The gate gave no verdict. The job's log says why." >>"$GITHUB_STEP_SUMMARY"
          exit
        fi
        "$PACELINE_PYTHON" -P - "$PACELINE_RUN/result.json" >>"$GITHUB_OUTPUT" <<'PYTHON'
        import json, pathlib, sys

        result = json.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(f"verdict={result['verdict']}\nratio={result.get('ratio') or ''}")
        PYTHON
        cat "$PACELINE_RUN/summary.md" >>"$GITHUB_STEP_SUMMARY"

    - name: Bundle the run
      if: ${{ !cancelled() && steps.publish.outputs.verdict != '' && inputs.bundle == 'true' }}
      continue-on-error: true
      shell: bash
      env:
        PACELINE_PYTHON: ${{ steps.prepare.outputs.python }}
        PACELINE_RUN: ${{ steps.prepare.outputs.run }}
      run: |
        "$PACELINE_PYTHON" -P -m paceline bundle "--out=$PACELINE_RUN/bundle.zip" "$PACELINE_RUN" ||
          echo "::warning::The run could not be bundled. Its verdict stands."

    - name: Upload the run folder
      if: always() && steps.prepare.outcome == 'success' && inputs.artifact != ''
      continue-on-error: true
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.prepare.outputs.run }}
        if-no-files-found: ignore
