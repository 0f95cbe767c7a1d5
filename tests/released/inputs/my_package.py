from paceline.frameworks.base import Framework, Invocation, LogFormat
from paceline.records.steps import Step


def parse(lines):
    for line in lines:
        step, seconds = line.partition("tick ")[2].split()[:2]
        yield Step(int(step), float(seconds))


FRAMEWORK = Framework(
    name="mine",
    formats=(LogFormat("mine", r"tick (?P<step>\d+) \d", parse),),
    invoke=lambda workload, placement: Invocation((placement.python, "-m", "my_trainer")),
)
