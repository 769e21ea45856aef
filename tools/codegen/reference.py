"""docs/reference.md: the header's comments, in a section for each file of src/ffi."""

import re

from tools.codegen.header import ROOT, Header, Item

SOURCE = ROOT / "src" / "ffi"
# Where a file's name would not do.
TITLES = {
    "dlpack": "DLPack",
    "matmul": "Matrix products",
    "rl": "Reinforcement learning",
    "rope": "Rotary positions",
    "conv": "Convolution",
}


def page(header: Header) -> str:
    sections = _sections(header)
    known = {item.name for items in sections.values() for item in items}
    lines = [
        "# Reference",
        "",
        "Generated from [`pulsatrix.h`](../include/pulsatrix.h) by `make header`."
        " [The C API](c-api.md) has the rules.",
        "",
        _linked(header.preamble, known).replace(":\n-", ":\n\n-"),
        "",
        "| Section | Functions |",
        "| --- | --- |",
    ]
    for title, items in sections.items():
        names = [item.name for item in items if item.name in header.functions]
        lines.append(f"| {title} | {', '.join(f'[{name}](#{name})' for name in names)} |")
    for title, items in sections.items():
        lines += ["", f"## {title}"]
        if constants := [item for item in items if item in header.constants]:
            lines += ["", *_table(constants, known)]
        for item in items:
            if not item.text.startswith("#define"):
                lines += ["", f"### {item.name}", "", "```c", item.text, "```"]
                lines += ["", _linked(item.doc, known)] if item.doc else []
            if item.name in header.enums:
                lines += ["", *_table(list(header.enums[item.name].values()), known)]
    return "\n".join(lines) + "\n"


def _sections(header: Header) -> dict[str, list[Item]]:
    modules = re.findall(r"(?m)^mod (\w+);", (SOURCE / "mod.rs").read_text())
    sections = {}
    for name in modules:
        source = (SOURCE / f"{name}.rs").read_text()
        defined = set(re.findall(r"(?m)^pub .*?\b((?:px|PX)_\w+)", source))
        if items := [item for item in header.items if item.name in defined]:
            sections[TITLES.get(name, name.replace("_", " ").capitalize())] = items
    placed = {item.name for items in sections.values() for item in items}
    if lost := header.functions.keys() - placed:
        raise SystemExit(f"no module of {SOURCE} defines {', '.join(sorted(lost))}")
    return sections


def _table(constants: list[Item], known: set[str]) -> list[str]:
    rows = ["| Constant | Value | Meaning |", "| --- | --- | --- |"]
    for each in constants:
        meaning = _linked(each.doc, known).replace("\n", " ").replace("|", "\\|")
        rows.append(f"| `{each.name}` | {each.value} | {meaning} |")
    return rows


def _linked(doc: str, known: set[str]) -> str:
    """Links the names of functions and types, and keeps Markdown from reading stars."""

    def replace(match: re.Match[str]) -> str:
        word = match[0]
        return "\\*" if word == "*" else f"[{word}](#{word})" if word in known else word

    return re.sub(r"(?m)`[^`]*`|^    .*$|\bpx_\w+|\*", replace, doc)
