# The public interface of release 0.1.0, generated from commit 6412530. test_surface.py demands that all of it stays.

# Arguments go by their place. What is not said is false or absent.
commands:
  paceline:
    --version: {takes_value: false, default: false}
  paceline gate:
    argument 1: {takes_value: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --detach: {takes_value: false, default: false}
    --resume: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline run:
    argument 1: {takes_value: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --detach: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline compare:
    --baseline: {takes_value: true, required: true, repeats: true}
    --candidate: {takes_value: true, required: true, repeats: true}
    --tolerance: {takes_value: true, default: 2%}
    --launch-noise: {takes_value: true}
    --different-work: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline read:
    argument 1: {takes_value: true, required: true}
    --json: {takes_value: false, default: false}
  paceline diagnose:
    argument 1: {takes_value: true, required: true, repeats: true}
    --json: {takes_value: false, default: false}
  paceline report:
    argument 1: {takes_value: true, required: true}
    --out: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline train:
    argument 1: {takes_value: true, default: llama-tiny}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --devices: {takes_value: true, min: 1, max: 1048576}
    --gpu: {takes_value: true}
    --detach: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline schedule:
    argument 1: {takes_value: true, default: 1f1b}
    --stages: {takes_value: true, default: 4, min: 1, max: 64}
    --microbatches: {takes_value: true, default: 8, min: 1, max: 512}
    --forward: {takes_value: true, default: 1, min: 0, max: 1000000000.0}
    --backward: {takes_value: true, default: 1, min: 0, max: 1000000000.0}
    --weights: {takes_value: true, default: 1, min: 0, max: 1000000000.0}
    --svg: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline workloads:
    argument 1: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline doctor:
    argument 1: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --json: {takes_value: false, default: false}
  paceline bisect:
    argument 1: {takes_value: true}
    --over: {takes_value: true}
    --dates: {takes_value: true}
    --releases: {takes_value: true}
    --package: {takes_value: true}
    --commits: {takes_value: true}
    --stacks: {takes_value: true}
    --use: {takes_value: true, repeats: true}
    --repo: {takes_value: true, default: .}
    --build: {takes_value: true}
    --test: {takes_value: true}
    --reduce: {takes_value: false, default: true}
    --no-reduce: {takes_value: false, default: true}
    --resume: {takes_value: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline profile:
    argument 1: {takes_value: true, repeats: true}
    --steps: {takes_value: true, default: 5, min: 1, max: 1000}
    --perfetto: {takes_value: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline tune:
    argument 1: {takes_value: true}
    --over: {takes_value: true, repeats: true}
    --space: {takes_value: true}
    --budget: {takes_value: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline status:
    argument 1: {takes_value: true, required: true}
    --json: {takes_value: false, default: false}
  paceline attach:
    argument 1: {takes_value: true, required: true}
    --json: {takes_value: false, default: false}
  paceline cancel:
    argument 1: {takes_value: true, required: true}
    --json: {takes_value: false, default: false}
  paceline bundle:
    argument 1: {takes_value: true, required: true}
    --out: {takes_value: true}
    --include: {takes_value: true, repeats: true}
    --json: {takes_value: false, default: false}
  paceline replay:
    argument 1: {takes_value: true, required: true}
    --out: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --detach: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline control:
    argument 1: {takes_value: true, required: true}
  paceline stack: {}
  paceline history:
    --workload: {takes_value: true, default: ''}
    --stack: {takes_value: true, default: ''}
    --since: {takes_value: true}
    --last: {takes_value: true, min: 1}
    --json: {takes_value: false, default: false}
  paceline stack list:
    --json: {takes_value: false, default: false}
  paceline stack show:
    argument 1: {takes_value: true, default: THIS PYTHON}
    --pull: {takes_value: false, default: false}
    --runtime:
      takes_value: true
      default: auto
      choices: [auto, docker, podman, apptainer, enroot]
    --json: {takes_value: false, default: false}
  paceline stack diff:
    argument 1: {takes_value: true, required: true}
    argument 2: {takes_value: true, required: true}
    --pull: {takes_value: false, default: false}
    --runtime:
      takes_value: true
      default: auto
      choices: [auto, docker, podman, apptainer, enroot]
    --json: {takes_value: false, default: false}
  paceline stack env:
    argument 1: {takes_value: true, default: auto}
    --for: {takes_value: true, default: THIS PYTHON}
    --format:
      takes_value: true
      default: shell
      choices: [shell, env-file]
    --runtime:
      takes_value: true
      default: auto
      choices: [auto, docker, podman, apptainer, enroot]
    --json: {takes_value: false, default: false}
  paceline stack build:
    argument 1: {takes_value: true, required: true}
    --arm:
      takes_value: true
      default: baseline
      choices: [baseline, candidate]
    --push: {takes_value: true}
    --set: {takes_value: true, repeats: true}
    --dry-run: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}
  paceline history trends:
    --workload: {takes_value: true, default: ''}
    --stack: {takes_value: true, default: ''}
    --since: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline history import:
    argument 1: {takes_value: true, required: true, repeats: true}
    --json: {takes_value: false, default: false}
  paceline history rebuild:
    --json: {takes_value: false, default: false}
  paceline history site:
    argument 1: {takes_value: true, required: true}
    --workload: {takes_value: true, default: ''}
    --stack: {takes_value: true, default: ''}
    --since: {takes_value: true}
    --json: {takes_value: false, default: false}
  paceline history prune:
    argument 1: {takes_value: true, repeats: true}
    --older-than: {takes_value: true}
    --max-size: {takes_value: true}
    --dry-run: {takes_value: false, default: false}
    --json: {takes_value: false, default: false}

# Each group's commands run in order with --json, in a copy of format-1. `any` was null, and `[...]` is a list's items.
# Groups whose names start with `slow` are left to the full suite.
json:
  a gate:
  - run: gate project/spec.yaml --set candidate.env.SECONDS_PER_STEP=1.25 --out gated
    exit: 1
    prints: &gate
      verdict: string
      ratio: number
      interval: array
      reasons: array
      diagnosis: any
      measures:
      - &measures {name: string, unit: string, ratio: number, interval: array, verdict: string, baseline: number,
        candidate: number, pair_ratios: array}
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: {value: number, source: string}
      seconds: number
      more_pairs: any
      more_seconds: any
      stalls: array
      differences:
      - &differences {kind: string, name: string, baseline: any, candidate: string, baseline_source: any, candidate_source: string}
      notes: array
      profile: any
      workload: string
      resumable: boolean
      run: string
      report: string
  - run: status gated
    exit: 0
    prints:
      state: string
      job: any
      detail: string
      progress: string
      result: *gate
      run: string
  - run: history import gated
    exit: 0
    prints: {added: number, known: number}
  - run: bundle gated
    exit: 0
    prints: {bundle: string, bytes: number, files: array, notes: array}
  - run: replay gated.zip --dry-run
    exit: 0
    prints:
      spec: &spec
        workload: &workload {name: string, description: string, source: string, framework: string, command: array,
          hook: boolean, options: object, per_gpu: object, env: object, xla_flags: object, nodes: number, limits: object}
        baseline: &baseline {image: any, python: string, packages: array, tuning: string, env: object, xla_flags: object,
          options: object, mounts: array, secrets: array, libraries: array}
        candidate: *baseline
        cluster: {kind: string, nodes: number, processes: number, gpus: any, runtime: string, images: string,
          setup: array, python: any, partition: any, account: any, qos: any, exclude: array, options: array, queue_wait: any,
          replace_bad_nodes: number}
        gate: {tolerance: number, budget: number, turns: string, launch_noise: number, start_timeout: any, hang_timeout: any,
          max_pairs: number, settle_gain: boolean, profile: boolean}
        notify: array
        history: boolean
        folder: string
      turns: boolean
      arms:
        baseline:
          command: array
          stack: &stack
            python: string
            image: any
            swaps: array
            settings:
            - {kind: string, name: string, value: string, source: string, reason: any}
            options: object
            notes: array
          swaps: array
        candidate:
          command: array
          stack: *stack
          swaps: array
      sbatch: array
  a run:
  - run: run project/spec.yaml --out alone
    exit: 0
    prints: &run {ok: boolean, tokens_per_s_per_device: number, step_seconds: number, first_loss: number, last_loss: number,
      first_eval_loss: any, last_eval_loss: any, mfu: any, sizes: array, reasons: array, diagnosis: any, notes: array,
      run: string, report: string}
  - run: status alone
    exit: 0
    prints:
      state: string
      job: any
      detail: string
      progress: string
      result: *run
      run: string
  dry runs:
  - run: gate project/spec.yaml --dry-run
    exit: 0
    prints: &gate-2
      spec: *spec
      turns: boolean
      arms:
        baseline:
          command: array
          stack: &stack-2
            python: string
            image: any
            swaps: array
            settings:
            - &settings {kind: string, name: string, value: string, source: string, reason: string}
            options: object
            notes: array
          swaps: array
        candidate:
          command: array
          stack: *stack-2
          swaps: array
      sbatch: array
  - run: run project/spec.yaml --set cluster.kind=slurm --dry-run
    exit: 0
    prints:
      spec: *spec
      turns: boolean
      arms:
        baseline:
          command: array
          stack: *stack-2
          swaps: array
      sbatch: array
  - run: gate project/spec.yaml --set 'workloads=[llama-nano, llama-tiny]' --set workload=null --set baseline.tuning=none
      --dry-run
    exit: 0
    prints:
      workloads:
      - spec: *spec
        turns: boolean
        arms:
          baseline:
            command: array
            stack: &stack-3 {python: string, image: any, swaps: array, settings: array, options: object, notes: array}
            swaps: array
          candidate:
            command: array
            stack: *stack-3
            swaps: array
        sbatch: array
  - run: profile project/spec.yaml --set workload.hook=true --dry-run
    exit: 0
    prints: *gate-2
  - run: train llama-nano --dry-run
    exit: 0
    prints:
      parameters: number
      trained_parameters: number
      flops_per_token: number
      flops_per_step: number
      devices: number
      batch: number
      seq_len: number
      layout: {stages: number, data: number, fsdp: number, expert: number, tensor: number, microbatches: number}
      bytes_per_device: number
      memory: {weights: number, optimizer: number, gradients: number, copies: number, activations: number}
      fits_on: object
      fits: boolean
  - run: bisect project/spec.yaml --over env.A=1,2 --dry-run
    exit: 0
    prints: {points: array}
  - run: tune project/spec.yaml --over env.A=1,2 --dry-run
    exit: 0
    prints: {space: object, budget: number}
  a job:
  - run: gate project/spec.yaml --set cluster.kind=slurm --detach --out job
    exit: 0
    prints: &gate-3 {state: string, job: string, detail: string, progress: string, result: any, run: string}
  - run: status job
    exit: 0
    prints: *gate-3
  - run: cancel job
    exit: 0
    prints: *gate-3
  - run: attach job
    exit: 3
    prints: {verdict: string, ratio: any, interval: any, reasons: array, diagnosis: any, measures: array, headline: string,
      tolerance: number, pairs: number, took_turns: boolean, launch_noise: any, seconds: any, more_pairs: any,
      more_seconds: any, stalls: array, differences: array, notes: array, profile: any, workload: string, resumable: boolean,
      run: string, report: string}
  stored runs:
  - run: report results/crash
    exit: 0
    prints:
      verdict: string
      ratio: any
      interval: any
      reasons: array
      diagnosis: &diagnosis-2
        cause: string
        node: string
        evidence:
        - &evidence {file: string, line: number, text: string, count: number}
        remedy: string
        meaning: string
        infrastructure: boolean
        repeats: array
      measures: array
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: any
      seconds: number
      more_pairs: any
      more_seconds: any
      stalls: array
      differences:
      - *differences
      notes: array
      profile: any
      workload: string
      resumable: boolean
      run: string
      report: string
  - run: status results/stalls
    exit: 0
    prints:
      state: string
      job: any
      detail: string
      progress: string
      result:
        verdict: string
        ratio: number
        interval: array
        reasons: array
        diagnosis: any
        measures:
        - *measures
        headline: string
        tolerance: number
        pairs: number
        took_turns: boolean
        launch_noise: {value: number, source: string}
        seconds: number
        more_pairs: any
        more_seconds: any
        stalls:
        - {launch: string, step: number}
        differences:
        - *differences
        notes: array
        profile: any
        workload: string
        resumable: boolean
        run: string
        report: string
      run: string
  - run: status results/suite
    exit: 0
    prints:
      state: string
      job: any
      detail: string
      progress: string
      result:
        verdict: string
        results:
        - *gate
        headline: string
        notes: array
        run: string
      run: string
  - run: bisect --resume bisect-finished
    exit: 0
    prints: &bisect
      outcome: string
      headline: string
      last_good: string
      first_bad: string
      ratio: number
      culprits: array
      skipped: array
      attempts:
      - &attempts {baseline: string, candidate: string, answer: string, ratio: number, interval: array, detail: string,
        run: string}
      notes: array
      run: string
  logs:
  - run: compare --baseline baseline.log --candidate candidate.log --launch-noise 0.2%
    exit: 1
    prints: &compare
      verdict: string
      ratio: number
      interval: array
      reasons: array
      diagnosis: any
      measures:
      - *measures
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: {value: number, source: string}
      seconds: any
      more_pairs: any
      more_seconds: any
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: any
      resumable: boolean
      run: any
      report: any
  - run: compare --baseline baseline.log --candidate copy.log --launch-noise 0.2%
    exit: 0
    prints: *compare
  - run: compare --baseline baseline.log --candidate copy.log --launch-noise 5%
    exit: 4
    prints:
      verdict: string
      ratio: number
      interval: array
      reasons: array
      diagnosis: any
      measures:
      - *measures
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: {value: number, source: string}
      seconds: any
      more_pairs: number
      more_seconds: any
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: any
      resumable: boolean
      run: any
      report: any
  - run: compare --baseline failed.log --candidate collectives.log
    exit: 3
    prints:
      verdict: string
      ratio: any
      interval: any
      reasons: array
      diagnosis: &diagnosis
        cause: string
        node: string
        evidence:
        - *evidence
        remedy: string
        meaning: string
        infrastructure: boolean
        repeats:
        - *evidence
      measures: array
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: any
      seconds: any
      more_pairs: any
      more_seconds: any
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: any
      resumable: boolean
      run: any
      report: any
  - run: read failed.log
    exit: 0
    prints:
      format: string
      steps:
      - {step: number, seconds: number, tokens_per_s_per_device: number, tflops_per_device: any, loss: number,
        batch: number, eval_loss: any}
      summary: {step_seconds: number, tokens_per_s_per_device: number, tflops_per_device: any, steady_steps: number}
      dropped:
      - {step: number, reason: string}
      no_steady_state: any
      non_finite_step: any
      sizes: array
      work: object
      repeats:
      - *evidence
      notes: array
  - run: read collectives.log
    exit: 0
    prints:
      format: string
      steps: array
      summary: {step_seconds: any, tokens_per_s_per_device: any, tflops_per_device: any, steady_steps: number}
      dropped: array
      no_steady_state: any
      non_finite_step: any
      sizes:
      - {bytes: number, bus_gb_per_s: number, seconds: number, wrong: number}
      work: object
      repeats: array
      notes: array
  - run: diagnose failed.log
    exit: 0
    prints: *diagnosis
  traces:
  - run: profile inputs/baseline.xplane.pb
    exit: 0
    prints: &profile
      steps: number
      step_seconds: number
      parts: &parts {matmul: number, attention: number, other: number, exposed_communication: number, idle: number}
      hidden_communication: number
      slowest_rank: string
      ranks:
      - rank: string
        step_seconds: number
        parts: *parts
        hidden_communication: number
      operations:
      - {name: string, part: string, seconds: number}
      traces: array
      run: any
  - run: profile inputs/baseline.xplane.pb inputs/candidate.xplane.pb
    exit: 0
    prints:
      sentence: string
      parts:
      - &parts-2 {name: string, part: string, baseline: number, candidate: number}
      operations:
      - *parts-2
      baseline: *profile
      candidate: *profile
      run: any
  the history:
  - run: history
    exit: 0
    prints:
    - {id: string, time: string, workload: string, stack: string, platform: string, verdict: string, ratio: number,
      value: number, unit: string, nodes: array, run: string}
  - run: history trends --workload toy
    exit: 0
    prints:
    - workload: string
      stack: string
      platform: string
      unit: string
      basis: string
      runs: number
      changes:
      - {kind: string, time: string, entry: string, until: any, ratio: number, changed: array}
      noise: number
      smallest_drop: number
      points:
      - {entry: string, time: string, level: number, fitted: number}
  - run: history rebuild
    exit: 0
    prints: {runs: number}
  - run: history site site --workload alone
    exit: 0
    prints: {site: string}
  - run: history prune results --max-size 1 --dry-run
    exit: 0
    prints: {runs: array, freed_bytes: number, left_bytes: number}
  catalogs:
  - run: schedule
    exit: 0
    prints:
      name: string
      seconds: number
      bubble: number
      peak_activations: array
      ops:
      - {rank: number, kind: string, stage: number, microbatch: number, start: number, end: number}
  - run: workloads llama-nano
    exit: 0
    prints: *workload
  - run: workloads nano
    exit: 0
    prints:
    - *workload
  - run: stack list
    exit: 0
    prints:
      stacks:
      - {name: string, image: string, digest: string, description: string, components: object, env: object, note: string,
        source: string, nightlies: object}
      profiles:
      - {name: string, description: string, gpus: array}
  - run: stack show maxtext-v26.5
    exit: 0
    prints: &stack-show {name: string, image: string, digest: any, inspected: boolean, components: object, libraries: object,
      sources: object, env: object, xla_flags: object, packages: object, disagreements: array, notes: array}
  - run: stack show hopper
    exit: 0
    prints: {name: string, description: string, extends: string, gpus: array, xla_flags: object, options: object,
      env: {CUDA_DEVICE_MAX_CONNECTIONS: {value: string, reason: string, source: string}}}
  - run: stack diff maxtext-v26.4 maxtext-v26.5
    exit: 0
    prints:
      differences:
      - {section: string, name: string, left: string, right: string}
      left: *stack-show
      right: *stack-show
  - run: stack env cpu
    exit: 0
    prints:
      settings:
      - *settings
      notes: array
  - run: stack build project/spec.yaml --set baseline.python=null --set baseline.image=localhost/base:1 --set
      baseline.tuning=none --dry-run
    exit: 0
    prints: {image: string, id: string, base: string, base_digest: any, packages: array, libraries: array, env: object,
      notes: array}
  - run: doctor project/spec.yaml
    exit: 0
    prints:
      ok: boolean
      checks:
      - {name: string, status: string, detail: string}
  slow verdicts:
  - run: gate project/spec.yaml
    exit: 0
    prints: &gate-4
      verdict: string
      ratio: number
      interval: array
      reasons: array
      diagnosis: any
      measures:
      - *measures
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: {value: number, source: string}
      seconds: number
      more_pairs: any
      more_seconds: any
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: string
      resumable: boolean
      run: string
      report: string
  - run: gate project/spec.yaml --set baseline.env.FAULT=crash
    exit: 3
    prints:
      verdict: string
      ratio: any
      interval: any
      reasons: array
      diagnosis: *diagnosis-2
      measures: array
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: any
      seconds: number
      more_pairs: any
      more_seconds: any
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: string
      resumable: boolean
      run: string
      report: string
  - run: gate project/spec.yaml --set gate.launch_noise=5% --set gate.max_pairs=1
    exit: 4
    prints:
      verdict: string
      ratio: number
      interval: array
      reasons: array
      diagnosis: any
      measures:
      - *measures
      headline: string
      tolerance: number
      pairs: number
      took_turns: boolean
      launch_noise: {value: number, source: string}
      seconds: number
      more_pairs: number
      more_seconds: number
      stalls: array
      differences: array
      notes: array
      profile: any
      workload: string
      resumable: boolean
      run: string
      report: string
  - run: run project/spec.yaml --set baseline.env.FAULT=crash
    exit: 3
    prints:
      ok: boolean
      tokens_per_s_per_device: number
      step_seconds: number
      first_loss: number
      last_loss: number
      first_eval_loss: any
      last_eval_loss: any
      mfu: any
      sizes: array
      reasons: array
      diagnosis: *diagnosis-2
      notes: array
      run: string
      report: string
  - run: replay bundle.zip
    exit: 1
    prints: *gate
  - run: 'gate project/spec.yaml --set workload=null --set ''workloads=[{command: [python, train.py]}]'''
    exit: 0
    prints:
      verdict: string
      results:
      - *gate-4
      headline: string
      notes: array
      run: string
  slow searches:
  - run: bisect project/spec.yaml --over env.SECONDS_PER_STEP=1,2
    exit: 0
    prints: *bisect
  - run: bisect project/spec.yaml --over env.A=1,2
    exit: 4
    prints:
      outcome: string
      headline: string
      last_good: any
      first_bad: any
      ratio: any
      culprits: array
      skipped: array
      attempts:
      - *attempts
      notes: array
      run: string
  - run: bisect project/spec.yaml --over env.FAULT=crash,nan
    exit: 3
    prints:
      outcome: string
      headline: string
      last_good: any
      first_bad: any
      ratio: any
      culprits: array
      skipped: array
      attempts:
      - {baseline: string, candidate: string, answer: string, ratio: any, interval: any, detail: string, run: string}
      notes: array
      run: string
  - run: tune project/spec.yaml --over env.SECONDS_PER_STEP=0.5
    exit: 0
    prints:
      format: number
      outcome: string
      headline: string
      ratio: number
      interval: array
      settings: object
      profile: string
      trials:
      - &trials {settings: object, ratio: number, detail: string, run: string}
      notes: array
      run: string
  - run: tune project/spec.yaml --over env.A=1
    exit: 0
    prints:
      format: number
      outcome: string
      headline: string
      ratio: any
      interval: any
      settings: object
      profile: any
      trials:
      - *trials
      notes: array
      run: string
  - run: tune project/spec.yaml --over env.A=1 --set baseline.env.FAULT=crash
    exit: 3
    prints:
      format: number
      outcome: string
      headline: string
      ratio: any
      interval: any
      settings: object
      profile: any
      trials:
      - {settings: object, ratio: any, detail: string, run: string}
      notes: array
      run: string
  slow commands that start JAX:
  - run: doctor
    exit: 0
    prints:
      ok: boolean
      checks:
      - {name: string, status: string, detail: string}
  - run: train llama-nano --set layers=1 --set seq_len=32 --set vocab_size=256 --set steps=12 --set baseline.tuning=none
    exit: 0
    prints: *run

# Command lines that print no result, and their exit codes.
errors:
  gate --no-such-flag: 2
  gate absent.yaml: 2
  control results/slowdown: 2
  history site project/spec.yaml/site: 3

# Keys at every depth, also those that need a GPU, an image or a swap to be printed. Lists are left unmarked.
records:
  paceline.GateResult: &GateResult
    verdict: {}
    ratio: {}
    interval: {}
    reasons: {}
    diagnosis: &diagnosis-3
      cause: {}
      node: {}
      evidence: &evidence-2 {file: {}, line: {}, text: {}, count: {}}
      remedy: {}
      meaning: {}
      infrastructure: {}
      repeats: *evidence-2
    measures: {name: {}, unit: {}, ratio: {}, interval: {}, verdict: {}, baseline: {}, candidate: {}, pair_ratios: {}}
    headline: {}
    tolerance: {}
    pairs: {}
    took_turns: {}
    launch_noise: {value: {}, source: {}}
    seconds: {}
    more_pairs: {}
    more_seconds: {}
    stalls: {launch: {}, step: {}}
    differences: {kind: {}, name: {}, baseline: {}, candidate: {}, baseline_source: {}, candidate_source: {}}
    notes: {}
    profile:
      sentence: {}
      parts: &parts-3 {name: {}, part: {}, baseline: {}, candidate: {}}
      operations: *parts-3
      baseline: &baseline-2
        steps: {}
        step_seconds: {}
        parts: {}
        hidden_communication: {}
        slowest_rank: {}
        ranks: {rank: {}, step_seconds: {}, parts: {}, hidden_communication: {}}
        operations: {name: {}, part: {}, seconds: {}}
        traces: {}
        run: {}
      candidate: *baseline-2
      run: {}
    workload: {}
    resumable: {}
    run: {}
    report: {}
  paceline.SuiteResult:
    verdict: {}
    results: *GateResult
    headline: {}
    notes: {}
    run: {}
  paceline.Reading:
    format: {}
    steps: {step: {}, seconds: {}, tokens_per_s_per_device: {}, tflops_per_device: {}, loss: {}, batch: {}, eval_loss: {}}
    summary: {step_seconds: {}, tokens_per_s_per_device: {}, tflops_per_device: {}, steady_steps: {}}
    dropped: {step: {}, reason: {}}
    no_steady_state: {}
    non_finite_step: {}
    sizes: &sizes {bytes: {}, bus_gb_per_s: {}, seconds: {}, wrong: {}}
    work: {}
    repeats: *evidence-2
    notes: {}
  paceline.Diagnosis: *diagnosis-3
  paceline.records.result.RunResult:
    ok: {}
    tokens_per_s_per_device: {}
    step_seconds: {}
    first_loss: {}
    last_loss: {}
    first_eval_loss: {}
    last_eval_loss: {}
    mfu: {}
    sizes: *sizes
    reasons: {}
    diagnosis: *diagnosis-3
    notes: {}
    run: {}
    report: {}
  paceline.records.stack.PreparedStack:
    python: {}
    image: {reference: {}, runtime: {}, id: {}, digest: {}, base_digest: {}, name: {}, file: {}, overlays: {},
      archive: {}, present: {}, rootless: {}}
    swaps:
      soname: {}
      origin: {source: {}, sha256: {}, member: {}, commit: {}, ci_run: {}}
      build_id: {}
      copies:
        path: {}
        old_id: {}
        new_id: {}
        search_path: {tag: {}, text: {}}
        renamed: {}
        carried: {}
        already_missing: {}
      bridges: {needed: {}, provided: {}, folders: {}}
      kpack: {}
    settings: {kind: {}, name: {}, value: {}, source: {}, reason: {}}
    options: {}
    notes: {}

# What is given, and what it resolves to if that is not the same. Of a suite, the last workload's spec.
specs:
  every key:
    given:
      workload:
        name: mine
        description: A model
        source: A paper
        framework: maxtext
        command: [python, train.py]
        hook: true
        options: {steps: 30}
        per_gpu:
          gfx942: {batch: 4}
        env: {A: '1'}
        xla_flags: {xla_gpu_enable_triton_gemm: 'false'}
        nodes: 2
        limits: {nofile: 1024, nproc: 1024, memlock: 1024, stack: 1024}
      baseline:
        image: localhost/base:1
        python: python3
        packages: [jax==0.10.2]
        tuning: hopper
        env: {NCCL_DEBUG: INFO, UNSET: null}
        xla_flags: {xla_gpu_autotune_level: '0'}
        options: {steps: 5}
        mounts: ['/data:/data:ro']
        secrets: [HOOK_URL]
        libraries:
        - {source: /build/librccl.so.1, sha256: abababababababababababababababababababababababababababababababab,
          commit: abc123, ci_run: '17'}
      candidate:
        image: localhost/base:1
        python: python3
        packages: [jax==0.10.2]
        tuning: none
        env: {NCCL_DEBUG: INFO, UNSET: null}
        xla_flags: {xla_gpu_autotune_level: '0'}
        options: {steps: 5}
        mounts: ['/data:/data:ro']
        secrets: [HOOK_URL]
        libraries:
        - {source: /build/librccl.so.1, sha256: abababababababababababababababababababababababababababababababab,
          commit: abc123, ci_run: '17'}
      cluster:
        kind: slurm
        nodes: 2
        processes: 8
        gpus: 8
        runtime: podman
        images: archive
        setup: [module load rocm]
        python: /usr/bin/python3
        partition: gpu
        account: team
        qos: high
        exclude: [node3]
        options: [--constraint=ib]
        queue_wait: 600
        replace_bad_nodes: 2
      gate: {tolerance: 0.05, budget: 7200, turns: 'off', launch_noise: 0.01, start_timeout: 600, hang_timeout: 60,
        max_pairs: 8, settle_gain: true, profile: true}
      notify:
      - variable: HOOK_URL
        when: [pass, regression, inconclusive, invalid]
      history: nightly
  the defaults:
    given:
      workload:
        command: [python, train.py]
    means:
      workload:
        name: command
        description: ''
        source: ''
        framework: command
        command: [python, train.py]
        hook: false
        options: {}
        per_gpu: {}
        env: {}
        xla_flags: {}
        nodes: 1
        limits: {}
      baseline: {image: null, python: null, packages: [], tuning: auto, env: {}, xla_flags: {}, options: {}, mounts: [],
        secrets: [], libraries: []}
      candidate: {image: null, python: null, packages: [], tuning: auto, env: {}, xla_flags: {}, options: {},
        mounts: [], secrets: [], libraries: []}
      cluster: {kind: local, nodes: 1, processes: 1, gpus: null, runtime: auto, images: registry, setup: [], python: null,
        partition: null, account: null, qos: null, exclude: [], options: [], queue_wait: null, replace_bad_nodes: 0}
      gate: {tolerance: 0.02, budget: 1800.0, turns: auto, launch_noise: null, start_timeout: null, hang_timeout: null,
        max_pairs: 64, settle_gain: false, profile: false}
      notify: []
      history: true
  a local cluster with Slurm's keys:
    given:
      workload:
        command: [python, train.py]
      cluster:
        kind: local
        nodes: 2
        processes: 8
        gpus: 8
        runtime: podman
        images: archive
        setup: [module load rocm]
        python: /usr/bin/python3
        partition: gpu
        account: team
        qos: high
        exclude: [node3]
        options: [--constraint=ib]
        queue_wait: 600
        replace_bad_nodes: 2
  a cluster without a kind:
    given:
      workload:
        command: [python, train.py]
      cluster:
        nodes: 2
        processes: 8
        gpus: 8
        runtime: podman
        images: archive
        setup: [module load rocm]
        python: /usr/bin/python3
    means:
      cluster:
        kind: local
        nodes: 2
        processes: 8
        gpus: 8
        runtime: podman
        images: archive
        setup: [module load rocm]
        python: /usr/bin/python3
  Slurm's defaults:
    given:
      workload:
        command: [python, train.py]
      cluster: {kind: slurm}
    means:
      cluster: {kind: slurm, nodes: 1, processes: 1, gpus: null, runtime: auto, images: registry, setup: [], python: null,
        partition: null, account: null, qos: null, exclude: [], options: [], queue_wait: null, replace_bad_nodes: 0}
  short forms and inheritance:
    given:
      workload:
        extends: llama-nano
        options: {steps: 7}
      baseline:
        packages: [jax==0.10.2, optax]
        env: {A: 1}
        xla_flags: --xla_gpu_autotune_level=0
        libraries: /build/librccl.so.1
      candidate:
        packages: [jax==0.12.1]
        env: {B: 2}
        tuning: false
      gate: {tolerance: 3%, budget: 1h30m, hang_timeout: '1:30:00', start_timeout: 90s, turns: true}
      notify: HOOK_URL
      history: false
    means:
      workload:
        name: llama-nano
        framework: builtin
        options: {model: llama-nano, steps: 7}
      baseline:
        image: null
        python: null
        packages: [jax==0.10.2, optax]
        tuning: auto
        env: {A: '1'}
        xla_flags: {xla_gpu_autotune_level: '0'}
        options: {}
        mounts: []
        secrets: []
        libraries:
        - {source: /build/librccl.so.1, sha256: null, commit: null, ci_run: null}
      candidate:
        image: null
        python: null
        packages: [jax==0.12.1, optax]
        tuning: none
        env: {A: '1', B: '2'}
        xla_flags: {xla_gpu_autotune_level: '0'}
        options: {}
        mounts: []
        secrets: []
        libraries:
        - {source: /build/librccl.so.1, sha256: null, commit: null, ci_run: null}
      gate: {tolerance: 0.03, budget: 5400.0, turns: 'on', launch_noise: null, start_timeout: 90.0, hang_timeout: 5400.0,
        max_pairs: 64, settle_gain: false, profile: false}
      notify:
      - variable: HOOK_URL
        when: [pass, regression, inconclusive, invalid]
      history: false
  a suite:
    given:
      workloads: [llama-nano, llama-tiny]
    means:
      workload: {name: llama-tiny}
  a suite as a list of workload:
    given:
      workload: [llama-nano, llama-tiny]
    means:
      workload: {name: llama-tiny}

# The words that a key of the spec takes.
choices:
  cluster.kind: [local, slurm]
  cluster.runtime: [auto, docker, podman, apptainer, enroot]
  cluster.images: [registry, archive]
  gate.turns: [auto, 'on', 'off']

# Names that a spec can use.
catalogs:
  stacks: [maxtext-v26.9, maxtext-v26.8, maxtext-v26.7, maxtext-v26.6, maxtext-v26.5, maxtext-v26.4, maxtext-v26.3.2,
    maxtext-v26.3.1, maxtext-v26.3, maxtext-v26.2, maxtext-v26.1, maxtext-v25.11, maxtext-v25.9.1, maxtext-v25.9,
    maxtext-v25.7-jax060, maxtext-v25.7, maxtext-v25.5, maxtext-v25.4, nvidia-jax, nvidia-maxtext, nvidia-base,
    nvidia-equinox, nvidia-axlearn, nvidia-alphafold, nvidia-levanter, nvidia-pax, nvidia-upstream-pax, nvidia-t5x,
    nvidia-upstream-t5x, nvidia-gemma, nvidia-triton, nvidia-imagen]
  profiles: [ampere, blackwell, cpu, cuda, gfx942, gfx950, hopper, rocm]
  workloads: [llama-nano, llama-tiny, gpt-tiny, mistral-tiny, gemma-tiny, mixtral-tiny, llama-1b, gpt-2, gpt-2-xl,
    gemma-2b, gemma-7b, llama-2-7b, llama-2-70b, llama-3.1-8b, llama-3.1-70b, llama-3.1-405b, gpt-3-6.7b, gpt-3-175b,
    mistral-7b, mixtral-8x7b, mixtral-8x22b, all-reduce-jax, all-gather-jax, reduce-scatter-jax, all-to-all-jax,
    permute-jax, llama-tiny-maxtext, gpt-3-52k-maxtext, llama-nano-levanter, llama-2-7b-maxtext, llama-2-70b-maxtext,
    llama-3-8b-maxtext, llama-3-70b-maxtext, llama-3.1-8b-maxtext, llama-3.1-70b-maxtext, llama-3.3-70b-maxtext,
    llama-3.1-405b-maxtext, gpt-3-6b-maxtext, gpt-3-175b-maxtext, gemma-2b-maxtext, gemma-7b-maxtext, gemma-4-26b-maxtext,
    gemma-4-31b-maxtext, mistral-7b-maxtext, mixtral-8x7b-maxtext, mixtral-8x22b-maxtext, qwen-3-14b-maxtext,
    qwen-3-30b-a3b-maxtext, deepseek-v2-16b-maxtext, llama-2-7b-fp8-maxtext, llama-2-70b-fp8-maxtext, llama-3-8b-fp8-maxtext,
    llama-3-70b-fp8-maxtext, llama-3.3-70b-fp8-maxtext, gemma-4-31b-fp8-maxtext, qwen-3-14b-fp8-maxtext, gemma-4-26b-fp8-maxtext,
    mixtral-8x7b-fp8-maxtext, qwen-3-30b-a3b-fp8-maxtext, deepseek-v2-16b-fp8-maxtext, llama-3.1-70b-megatron,
    llama-3.1-70b-fp8-megatron, all-reduce-nccl-tests, all-reduce-rccl-tests, gpt-126m-paxml, llama-2-7b-paxml,
    glam-126m-paxml, t5-small-t5x, vit-base-t5x, imagen-500m-t5x, paligemma-3b-big-vision, gpt-2-small-levanter,
    llama-2-7b-levanter, mpt-125m-levanter, backpack-170m-levanter]

# Each package's __all__.
exported:
  paceline: [gate, compare, read_log, diagnose, GateResult, SuiteResult, Measure, Verdict, Diagnosis, Reading,
    InputError, PacelineError]
  paceline.pipeline: [Pipeline, initialize, Op, PipelineError, Schedule, make_schedule, Cost, Timeline, simulate]

# The exported names, and what a plugin imports.
python:
  paceline.gate:
    parameters: [spec=None, '*', out=None, set=()]
  paceline.compare:
    parameters: [baseline, candidate, '*', tolerance='2%', launch_noise=None, different_work=False]
  paceline.read_log:
    parameters: [path]
  paceline.diagnose:
    parameters: [path, '*more_paths']
  paceline.GateResult:
    parameters: ['*', verdict, ratio=None, interval=None, reasons=(), diagnosis=None, measures=(), headline='',
      tolerance=0.02, pairs=0, took_turns=False, launch_noise=None, seconds=None, more_pairs=None, more_seconds=None,
      stalls=(), differences=(), notes=(), profile=None, workload=None, resumable=False, run=None, report=None]
    attributes: [diagnosis, differences, headline, interval, launch_noise, measures, more_pairs, more_seconds,
      notes, pairs, profile, ratio, reasons, report, resumable, run, seconds, stalls, tolerance, took_turns, verdict,
      workload]
  paceline.SuiteResult:
    parameters: ['*', verdict, results, headline='', notes=(), run=None]
    attributes: [headline, notes, results, resumable, run, verdict]
  paceline.Measure:
    parameters: ['*', name, unit, ratio, interval, verdict, baseline=None, candidate=None, pair_ratios=()]
    attributes: [baseline, candidate, interval, name, pair_ratios, ratio, unit, verdict]
  paceline.Verdict:
    bases: [builtins.str]
    members: {PASS: pass, REGRESSION: regression, INCONCLUSIVE: inconclusive, INVALID: invalid}
  paceline.Diagnosis:
    parameters: ['*', cause, node=None, evidence=(), remedy=None, meaning=None, infrastructure=False, repeats=()]
    attributes: [cause, evidence, infrastructure, meaning, node, remedy, repeats]
  paceline.Reading:
    parameters: ['*', format, steps=(), summary=..., dropped=(), no_steady_state=None, non_finite_step=None, sizes=(),
      rows=(), work=..., repeats=(), notes=()]
    attributes: [dropped, format, no_steady_state, non_finite_step, notes, repeats, rows, sizes, steps, summary,
      work]
  paceline.InputError:
    bases: [paceline.PacelineError]
  paceline.PacelineError:
    bases: [builtins.Exception]
  paceline.pipeline.Pipeline:
    parameters: [stages, loss, params, example, '*', microbatches, schedule='1f1b', meshes=None, specs=None, 'batch_axes=(''data'',
        ''fsdp'')', split=None, tied=(), max_activations=None]
    attributes: [meshes]
    once made: [layout, schedule, split]
    methods:
      init: [self, optimizer, params]
      place: [self, params]
      step: [self, optimizer, params, state, inputs, targets, '*', clip=None]
      timelines: [self, params, inputs, targets]
      value_and_grad: [self, params, inputs, targets]
  paceline.pipeline.initialize:
    parameters: [coordinator=None, processes=None, process=None]
  paceline.pipeline.Op:
    parameters: [kind, stage, microbatch]
    bases: [builtins.tuple]
    attributes: [kind, microbatch, stage]
  paceline.pipeline.PipelineError:
    bases: [builtins.ValueError]
  paceline.pipeline.Schedule:
    parameters: [orders, name='custom']
    attributes: [microbatches, name, orders, ranks, sequence]
    methods:
      is_split: [self, op]
      needs: [self, op]
  paceline.pipeline.make_schedule:
    parameters: [name, ranks, microbatches]
  paceline.pipeline.Cost:
    parameters: [forward=1.0, backward=1.0, weights=1.0, activations=1.0]
    bases: [builtins.tuple]
    attributes: [activations, backward, forward, seconds, weights]
  paceline.pipeline.Timeline:
    parameters: [spans, peak_activations]
    attributes: [bubble, peak_activations, seconds, spans]
    methods:
      rows: [self]
  paceline.pipeline.simulate:
    parameters: [schedule, costs=None, '*', transfer=0]
  paceline.frameworks.base.Framework:
    parameters: [name, formats, invoke=None, check=..., anchor=..., carried=False, hook=False, requires=(), expected_steps=...,
      flops_per_token=..., neutral_options=..., solo_options=...]
    attributes: [anchor, carried, check, expected_steps, flops_per_token, formats, hook, invoke, name, neutral_options,
      requires, solo_options]
  paceline.frameworks.base.Invocation:
    parameters: [argv, env=...]
    attributes: [argv, env]
  paceline.frameworks.base.LogFormat:
    parameters: [name, pattern, parse]
    attributes: [name, parse, pattern]
  paceline.frameworks.base.Placement:
    parameters: [python, cluster, gpus, rank, coordinator_host, coordinator_port, output, compile_cache]
    attributes: [cluster, compile_cache, coordinator_host, coordinator_port, gpus, output, python, rank]
  paceline.frameworks.base.OptionError:
    bases: [builtins.ValueError]
    parameters: [message, '*', option=None]
  paceline.records.steps.Step:
    parameters: [step, seconds=None, tokens_per_s_per_device=None, tflops_per_device=None, loss=None, batch=None,
      eval_loss=None]
    attributes: [batch, eval_loss, loss, seconds, step, tflops_per_device, tokens_per_s_per_device]
  paceline.records.steps.Size:
    parameters: [bytes, bus_gb_per_s, seconds, wrong=0]
    attributes: [bus_gb_per_s, bytes, seconds, wrong]

# Attributes of `workload`, of `placement.cluster` of either kind, and of each of `placement.gpus`.
plugins read:
  workload: [name, description, source, framework, command, hook, options, per_gpu, env, xla_flags, nodes, limits,
    'on']
  cluster: [kind, nodes, processes, gpus, runtime, images, setup, python, partition, account, qos, exclude, options,
    queue_wait, replace_bad_nodes, ranks]
  gpu: [vendor, name, arch]

# action.yml
action:
  inputs:
    spec: {}
    set: {default: ''}
    timeout-minutes: {default: '360'}
    reserve-minutes: {default: '30'}
    runs: {default: paceline-runs}
    python: {default: ''}
    bundle: {default: 'true'}
    artifact: {default: paceline}
  outputs: [verdict, ratio, run]
