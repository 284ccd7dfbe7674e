"""What every layer needs: errors, settings, safe writes, secrets, ranks, the heartbeat and the types of requests."""
