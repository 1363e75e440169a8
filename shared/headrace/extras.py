"""What to tell someone whose install lacks an optional part."""


def install(extra: str) -> str:
    """pip adds the extra to the Headrace that is there, whether it came from a wheel, a git URL or a folder."""
    return f"""install Headrace with its "{extra}" extra: pip install 'headrace[{extra}]'"""
