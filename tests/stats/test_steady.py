from paceline.records.steps import Step
from paceline.stats.steady import summarise


def test_the_steps_of_several_launches_can_be_summarised_together():
    launch = [Step(step=number, seconds=2, time=2.0 * number) for number in range(1, 30)]
    summary = summarise(launch * 2, ())
    assert (summary.step_seconds, summary.sustained_step_seconds) == (2, 2)
