"""Patches of Celery, and uses of its private parts. `tests/test_contracts.py` pins what they rely on."""
