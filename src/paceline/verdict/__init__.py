"""From launches to a result, without touching a file, a process or a clock.

`validity` gives the verdicts that need no timing, `measures` lists what is compared, and `judge` decides.
"""
