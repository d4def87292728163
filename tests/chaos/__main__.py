import sys
from pathlib import Path

import click

from .faults import KINDS
from .soak import soak
from .storm import storm

_MOST_SHOWN = 20
_STRIKES = {kind.replace(" ", "-"): kind for kind in KINDS}


@click.command()
@click.argument("what", type=click.Choice(["storm", "soak"]), default="storm")
@click.option(
    "--broker",
    "brokers",
    type=click.Choice(["redis", "rabbitmq", "quorum"]),
    multiple=True,
    help="Default: the first two. quorum is RabbitMQ with quorum queues.",
)
@click.option(
    "--strike", "strikes", type=click.Choice(list(_STRIKES)), multiple=True, help="Only these. Default: all."
)
@click.option("--faults", type=click.IntRange(1, 200), help="How often to strike. Default: 120.")
@click.option("--tasks", type=click.IntRange(100), help="How many to send.")
@click.option("--short", is_flag=True, help="Fewer tasks, and each kind of strike once.")
@click.option(
    "--seed", default=1, show_default=True, help="Fixes the tasks and the faults, but not the timing."
)
@click.option(
    "--keep", type=click.Path(path_type=Path), help="A folder for the journal and the workers' logs."
)
def main(what, brokers, strikes, faults, tasks, short, seed, keep):
    """Strike workers, runners and the broker under load (storm), or look for leaks (soak)."""
    failed, kinds = False, [_STRIKES[each] for each in dict.fromkeys(strikes or _STRIKES)]
    faults = faults or (len(kinds) if short else 120)
    for broker in brokers or ("redis", "rabbitmq"):
        if what == "soak":
            problems = soak(broker, tasks or (5_000 if short else 100_000), seed, keep)
        else:
            problems = storm(broker, tasks or (1_000 if short else 10_000), faults, kinds, seed, keep)
        for problem in problems[:_MOST_SHOWN]:
            print(f"- {problem}")
        print(f"{broker}: {f'FAILED, with {len(problems)} problems' if problems else 'passed'}\n", flush=True)
        failed |= bool(problems)
    sys.exit(failed)


main()
