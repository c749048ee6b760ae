"""Which credit trains a policy soonest? Every rule trains through a real server."""
