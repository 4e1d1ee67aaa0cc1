"""From a table file to the columns, the target and the encoded inputs of a network."""
