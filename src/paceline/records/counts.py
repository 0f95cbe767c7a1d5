"""Amounts in words, for any package that writes a sentence."""


def count(amount: int, noun: str) -> str:
    """Write an amount with its noun, such as `1 pair` or `1,024 launches`."""
    if amount == 1:
        return f"1 {noun}"
    return f"{amount:,} {noun}{'es' if noun.endswith('ch') else 's'}"
