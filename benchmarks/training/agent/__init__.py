"""A search agent on real multi-hop questions, whose answers come from a simulated reader."""
