"""A policy that writes five searches together, and is rewarded for their merged results."""
