import pytest

from ..support import all_of

pytestmark = pytest.mark.slow


def test_a_pickled_row_holds_nothing_of_its_batch_mates(launch, host):
    setup = launch("tests.runner.pickling", workers=0)
    results = [setup.tasks.scale.delay(number) for number in range(3)]
    setup.start_worker(env={"C_FORCE_ROOT": "1"})
    for number, value in enumerate(all_of(results)):
        assert (value["row"].tolist(), value["of"]) == ([number] * 4, 3)
        assert value["row"].untyped_storage().nbytes() == 16
