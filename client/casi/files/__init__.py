"""Groups in files: see docs/files.md for the formats."""

from casi.files.reading import Entry, read_entries, read_groups
from casi.files.schema import group_to_json

__all__ = ["Entry", "group_to_json", "read_entries", "read_groups"]
