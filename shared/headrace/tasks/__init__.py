"""Custom tasks as their authors see them: the decorator, the context, and the replay behind it. None of it does I/O."""
