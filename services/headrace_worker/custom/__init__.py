"""Runs users' own tasks. Their code runs in a process for each job, so nothing that it does can harm the worker.

`runner.py` is the worker's side of a job, and `job_process.py` the other. `host.py` imports the users' modules once
and forks those processes. `calls.py` turns a task's model calls into requests on the queue.
"""
