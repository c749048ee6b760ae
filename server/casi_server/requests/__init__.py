"""From bytes on the wire to checked requests."""
