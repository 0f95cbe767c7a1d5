"""A swap in words."""

from paceline.records.swap import Copy, Swap


def describe_swap(swap: Swap) -> list[str]:
    """Describe a swap's whole plan. The first line is its heading."""
    lines = [line for copy in swap.copies for line in _copy_lines(copy)]
    for bridge in swap.bridges:
        lines.append(f"bridges {bridge.needed} to {bridge.provided}, an ABI risk")
        lines += [f"  with a link in {folder}" for folder in bridge.folders]
    if swap.kpack:
        lines.append(f"puts in ../.kpack of each copy: {', '.join(swap.kpack)}")
    return [_origin_line(swap), *(f"  {line}" for line in lines)]


def swap_notes(swap: Swap) -> list[str]:
    """List what every result must say about a swap."""
    notes = [f"{_origin_line(swap)}."]
    for bridge in swap.bridges:
        cause = f"the new {swap.soname} needs {bridge.needed}, which the stack lacks"
        notes.append(f"ABI risk: {cause}, so it was bridged to {bridge.provided}.")
    if carried := sorted({name for copy in swap.copies for name in copy.carried}):
        notes.append(f"{swap.soname} brought {', '.join(carried)} with it, which the stack lacks.")
    if all(copy.old_id in (swap.build_id, swap.origin.sha256) for copy in swap.copies):
        notes.append(f"The new {swap.soname} is the same build as the one it replaces.")
    return notes


def _origin_line(swap: Swap) -> str:
    origin = swap.origin
    facts = {"sha256": origin.sha256, "build-id": swap.build_id, "commit": origin.commit, "CI run": origin.ci_run}
    place = f"{origin.member} in {origin.source}" if origin.member else origin.source
    known = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    return f"{swap.soname} comes from {place} ({known})"


def _copy_lines(copy: Copy) -> list[str]:
    path = copy.search_path
    details = [f"with {path.tag} '{path.text}'" if path else "with no search path"]
    details += [f"asking for {new} in place of {old}" for old, new in copy.renamed.items()]
    if copy.carried:
        details.append(f"with {', '.join(copy.carried)} beside it")
    if copy.already_missing:
        details.append(f"already unresolved: {', '.join(copy.already_missing)}")
    return [f"replaces {copy.path} ({copy.old_id[:12]})", *(f"  {detail}" for detail in details)]
