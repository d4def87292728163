"""What the history keeps of an error. A message may quote a task's arguments, so most have only a type."""

import re

_HOW = r"(signal \d+( \(\w+\))?|exitcode \d+|its server died)"
# The worker's own words, up to where they would quote anyone else's. `queries` knows a crash by them.
_OWN_WORDS = re.compile(
    rf"(WorkerLostError: )?The runner of .+? ended (during this task|while loading it)"
    rf"(: {_HOW}( \(try \d+\))?\.)?"
    rf"|{_HOW}"
    r"|WorkerLostError: (Its runner ended|The server of .+? is dead)"
    r"|TimeLimitExceeded: [\d.]+"
    r"|LoadTimeout: The model .+? did not load within .+?\.(?= )"
    r"|OutOfMemory: .+? ran out of memory .+? held [\d.]+ \w+\."
)
_TYPE = re.compile(r"[^\s:]+(?=: |\Z)")


def kept_of(error: str) -> str:
    """`error` is a type, "Type: message", or a sentence of the worker's."""
    found = _OWN_WORDS.match(error) or _TYPE.match(error)
    return found[0] if found else ""
