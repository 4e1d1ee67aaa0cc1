"""From picture files and published sets to arrays of bytes."""
