"""Every patch of another library. `tests/compat` pins what each relies on."""
