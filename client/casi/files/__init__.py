"""Groups in files and tables: see docs/files.md for the formats."""

from casi.files.entry import Entry
from casi.files.frames import groups_from_table
from casi.files.reading import read_entries, read_groups
from casi.files.schema import group_to_json

__all__ = ["Entry", "group_to_json", "groups_from_table", "read_entries", "read_groups"]
