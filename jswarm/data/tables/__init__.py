"""From a table file to the columns, the target and the encoded inputs of a network."""

from jswarm.data.tables.files import open_table as open_table
from jswarm.data.tables.files import read_table as read_table
