"""What the hook of a watched workload is told, and what it reports."""

from typing import Literal, TypedDict

# The first is one call long, and none is scored.
WARM_UP_LAPS = 3
# Under `--function`: the key of the callable among a survey's functions, and the list of its AnswerParts.
TIMED_CALLABLE, ANSWER_INDEX = "the callable", "index.json"


class Watch(TypedDict):
    """What the hook does with a watched workload's jitted calls: survey them all, or time one function in laps."""

    survey: bool
    # In a survey, the name that the user gave. Otherwise the key of the function to time, if any.
    function: str | None
    # How many calls make a lap, during the warm-up and after it.
    first_laps: int
    lap: int
    loss: str | None


class HookLap(TypedDict):
    """Some calls of the step function, timed together."""

    event: Literal["lap"]
    process: int
    # How many calls it has made.
    step: int
    # For the first lap, since the rank was started. None for the calls that are left over when the program ends.
    seconds: float | None
    compiles: int
    # The mean over its calls, and the steps whose own loss matters: the first ones, and one that is not finite.
    loss: float | None
    single_losses: list[tuple[int, float]]
    # Whether a NaN was seen among the outputs.
    nan: bool


class FunctionCalls(TypedDict):
    """What a survey has seen of one jitted function. Times are in seconds since the rank was started."""

    key: str
    name: str
    # Its file and line, unless it is a library's.
    place: str | None
    calls: int
    # When its first and its latest call returned.
    first: float
    last: float
    # How long a call takes on idle devices, and the time from one call to the next.
    seconds: float
    pace: float
    # The process's, by the time that this function was warm.
    compile_seconds: float
    # Whether it takes a gradient, and how many in a call.
    trains: bool
    gradients: int
    flops: float | None
    # The loss's path among its outputs, and its number of values.
    loss: str | None
    loss_size: int
    # Of its inputs, the largest first. Those that an output has too are state.
    batch_shapes: list[list[int]]
    state_shapes: list[list[int]]
    # How many values the state has.
    state_size: int
    # Each shape that the batch's largest array was seen to have.
    seen_shapes: list[list[int]]
    # Whether its batch is the very same arrays at each call.
    resident: bool
    # Whether other threads or processes work beside its calls.
    works_beside: bool
    # If the host queues several calls and now and then pauses for longer than one takes, the mean of those pauses.
    hidden_pause: float


class HookSurvey(TypedDict):
    """A process's jitted calls so far. Each replaces the one before."""

    event: Literal["survey"]
    process: int
    seconds: float
    has_jax: bool
    # Why its calls cannot be watched.
    problem: str | None
    functions: list[FunctionCalls]
    # Whether the program has jitted a function of its own that it has not yet called.
    has_more: bool
    # Whether it has made the steps that the user asked for, and waits to be ended.
    still: bool


class AnswerPart(TypedDict):
    """One value that a timed callable returned. An array is in the file that has its place in the list for a name."""

    path: str
    # None for an array, and empty for an object that cannot be compared.
    text: str | None
    dtype: str
    stored: str
    shape: list[int]
