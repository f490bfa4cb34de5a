"""A second home for a run, which outlives its machine. docs/mirror.md says what it promises.

A mirror is laid out as a run's folder is. Its run.json is where an upload commits: it names the
one writer and the checkpoints that count, and is only ever replaced conditionally.
"""
