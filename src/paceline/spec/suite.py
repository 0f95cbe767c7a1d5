"""A spec with several workloads."""

from paceline.spec.document import Document

MAX_WORKLOADS = 99


def take_workloads(document: Document) -> None:
    """Rewrite `workloads: [a, b]` as `workload: [a, b]`."""
    if (workloads := document.data.pop("workloads", None)) is None:
        return
    if document.data.get("workload") is not None and document.places.get(("workloads",)) != "--set":
        raise document.error(("workloads",), "'workload' is given too. Keep one of the two.")
    if not isinstance(workloads, list | tuple):
        raise document.error(("workloads",), "this needs a list, such as [llama-nano, llama-tiny].")
    document.data["workload"] = workloads
    for path in [path for path in document.places if path[:1] == ("workloads",)]:
        document.places[("workload", *path[1:])] = document.places.pop(path)


def split_suite(document: Document) -> list[Document]:
    """Make one document for each workload, which still knows the lines of its keys."""
    workloads = document.data["workload"]
    if not 0 < len(workloads) <= MAX_WORKLOADS:
        raise document.error(("workload",), f"a suite has 1 to {MAX_WORKLOADS} workloads, not {len(workloads)}.")
    members = []
    for index, workload in enumerate(workloads):
        own = {
            ("workload", *path[2:]): at for path, at in document.places.items() if path[:2] == ("workload", str(index))
        }
        members.append(Document(document.data | {"workload": workload}, document.places | own))
    return members
