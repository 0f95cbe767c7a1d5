workload: {name: toy, command: [python, train.py]}
baseline: {python: /tmp/paceline-fixture/env/bin/python}
gate: {launch_noise: 0.2%}
