"""Where ranks stand when training stops, how they have ended, and who waits for whom."""
