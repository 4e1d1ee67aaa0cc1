"""The methods that a relay runs in turn."""
