"""Model traffic, recorded as it passes: the clients, the proxy, and the bytes kept for playback."""
