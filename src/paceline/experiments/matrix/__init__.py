"""Steps 3 and 4 for the gates of a matrix, which share their time and, where that is sound, their baseline."""
