"""The rules, as pure functions of events. Nothing here does I/O."""
