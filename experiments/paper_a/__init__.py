"""Tu, Zhan and Han (2010): the table, the figures, the methods that it only mentions, and ablations."""
