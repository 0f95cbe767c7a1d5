"""The life of one run, from its spec to its stored result.

In reading order: `api`, `validate`, `prepare`, `execute`, `gate_loop`, `publish`. `benchmark` and `profile` take the
gate loop's place for the other kinds of run, and `resume` takes that of `validate` and `prepare`. A run that must
queue for its nodes goes through `submit` on its way to `execute`, and is watched by `follow`.
"""
