"""Users' text, made safe to show. This imports nothing, so that the command can start at once."""


def spelt_out(text: str) -> str:
    r"""On one line, and with nothing that a terminal would obey or XML would refuse.

    >>> print(spelt_out("\x1b[31mred"))
    \x1b[31mred
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
