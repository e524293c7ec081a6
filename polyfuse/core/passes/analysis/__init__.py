"""Questions about programs and loops that several passes ask."""
