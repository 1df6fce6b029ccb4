"""One reader a format. Each is a generator of `Part`s, so that no data set has to fit in memory."""
