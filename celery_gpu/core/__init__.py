"""What every other part uses: settings, lanes, headers, and small helpers."""
