"""Finds what a script's loops change, so that a checkpoint holds that state even if job.track was given no names.

1. `search` walks the script's variables (`frames`) and the objects in them (`kinds`, `modules`), giving each a key.
2. `baseline` fingerprints all of that before the first loop.
3. At a save, `script_state` and `variables` turn what differs from the baseline into the entries of a checkpoint.
4. In a resumed run, `restore` loads the entries, and `startup` decides which changes to the set-up code override them.

Each other module handles one kind of state. Every string that is a key or a `kind` in an entry is checkpoint format.
"""
