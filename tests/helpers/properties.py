"""Run a check on many seeded cases. EFFOP_PROPERTY_CASES sets how many, for each program."""

import os

_CASES = int(os.environ.get("EFFOP_PROPERTY_CASES", 0))


def for_seeds(check, quick=25, also=(), most_refused=0.0):
    """`check(seed)` returns "refused" where it has excused a refusal, and their share is capped."""
    seeds, refused = [*also, *range(1, (_CASES or quick) + 1)], []
    for seed in seeds:
        try:
            if check(seed) == "refused":
                refused.append(seed)
        except Exception as error:
            error.add_note(f"This was seed {seed}.")
            raise
    # A few cases can stray from the share by two standard deviations.
    expected = most_refused * len(seeds)
    assert len(refused) <= expected + 2 * expected**0.5, f"refused: {refused}"
