description: Found by paceline tune for toy
env:
  MALLOC_MMAP_MAX_:
    value: '0'
    reason: Large buffers come from the heap, so they are not mapped and faulted in
      again at every step.
  MALLOC_TRIM_THRESHOLD_:
    value: '4000000000'
    reason: Freed memory stays in the process for the next step.
  MALLOC_ARENA_MAX:
    value: '1'
    reason: Threads share the main heap; other arenas give their large blocks back
      to the kernel.
  SECONDS_PER_STEP:
    value: '0.5'
    source: paceline tune
