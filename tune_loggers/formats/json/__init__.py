"""``result.json``, both ways."""
