"""The `jswarm` command. It parses options and prints, and holds no algorithm."""
