"""Running one step on several ranks: the tape, placeholders and coroutines. Knows no process group."""
