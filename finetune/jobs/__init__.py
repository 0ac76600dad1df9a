"""Job planning, the database-backed job queue, and the workers that run each job in a child process."""
