"""A move copies a job's pages into another worker's prefix cache, and then hands over its lease."""
