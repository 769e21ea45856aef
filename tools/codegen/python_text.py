"""How the header's names and comments read in Python."""

import keyword
import textwrap

WIDTH = 100
NOTICE = "# Generated from include/pulsatrix.h; `make header` renews it."


def class_name(c_name: str) -> str:
    return "".join(word.capitalize() for word in c_name.split("_")[1:])


def variable_name(c_name: str) -> str:
    return f"{c_name}_" if keyword.iskeyword(c_name) else c_name


def docstring(doc: str, depth: int) -> list[str]:
    """Its lines, for a block that is indented so many times; the caller indents them."""
    if not doc:
        return []
    lines: list[str] = []
    for paragraph in doc.replace("\\", "\\\\").split("\n\n"):
        # Room is left for the quotes.
        wrapped = textwrap.wrap(paragraph, WIDTH - 4 * depth - 7, break_on_hyphens=False)
        lines += ["", *(paragraph.splitlines() if paragraph.startswith(" ") else wrapped)]
    text = "\n".join(lines[1:])
    return f'"""{text}{"" if len(lines) == 2 and text[-1] != chr(34) else chr(10)}"""'.splitlines()


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def module(summary: str, *parts: list[str]) -> str:
    lines = [NOTICE, f'"""{summary}"""', *(line for part in parts for line in ["", *part])]
    return "\n".join(lines) + "\n"
