"""The ABI as facts, each with a name and a value. Run, it renews the baseline of them."""

import re
import sys
from pathlib import Path

import nullable

from pulsatrix.c import check, ffi, lib
from tools.codegen import header

BASELINE = Path(__file__).with_name("abi.txt")
# Each release changes them.
UNFIXED = {"PX_VERSION_MINOR", "PX_VERSION_PATCH"}


def declared(path=header.HEADER):
    """The names of parameters count, or two of one type could change places unseen."""
    items, parsed, facts = header.read(path).items, header.parse(path), {}
    for item in (item for item in items if item.name not in UNFIXED):
        text = re.sub(r"\s+", " ", item.text).replace("struct ", "").removesuffix(";")
        if text.startswith("#define"):
            facts[f"constant {item.name}"] = str(item.value)
        elif "(" in text and not text.startswith("typedef"):
            facts[f"function {item.name}"] = text.replace(item.name, "", 1)
        elif not item.variables:
            facts[f"type {item.name}"] = text.removeprefix("typedef ")
        else:
            facts |= layout(parsed, item)
    return facts


def named_fields(struct):
    """A reserved field may get a use."""
    return [field for field in struct.variables if field.name != "reserved"]


def layout(parsed, struct):
    measure = "least size" if struct.variables[0].name == "struct_size" else "size"
    facts = {f"{measure} {struct.name}": str(parsed.sizeof(struct.name))}
    for field in named_fields(struct):
        offset = parsed.offsetof(struct.name, field.name)
        facts[f"field {struct.name}.{field.name}"] = f"{field.type} at {offset}"
    return facts


def defaults():
    """What the library's initializers write."""
    known, facts = header.read(), {}
    for name, struct in known.structs.items():
        if not (init := known.functions.get(f"{name}_init")):
            continue
        variants = {"": ()}
        for choice in init.variables[2:]:
            variants = {
                f" for {own.name}": (own.value,) for own in known.enums[choice.type].values()
            }
        for variant, arguments in variants.items():
            options = ffi.new(f"{name} *")
            check(getattr(lib, init.name)(options, ffi.sizeof(name), *arguments))
            for field in named_fields(struct)[1:]:
                facts[f"default {name}.{field.name}{variant}"] = spell(getattr(options, field.name))
    return facts


def spell(value):
    if not isinstance(value, ffi.CData):
        return repr(value)
    if ffi.typeof(value).kind == "array":
        return repr(list(value))
    return "a pointer" if value else "NULL"


def current():
    return declared() | defaults()


def baseline():
    return dict(line.split(": ", 1) for line in BASELINE.read_text().splitlines())


def breaks(old, new):
    def is_kept(name):
        has_grown = name.startswith("least size") and int(new.get(name, 0)) > int(old[name])
        return has_grown or new.get(name) == old[name]

    return [
        f"{name} was {old[name]}, and is {new.get(name, 'gone')}"
        for name in old
        if not is_kept(name)
    ]


if __name__ == "__main__":
    facts = current()
    if "--break" not in sys.argv and (found := breaks(baseline(), facts)):
        sys.exit("\n".join([*found, "That breaks compiled programs. BREAK=1 accepts it."]))
    BASELINE.write_text("".join(f"{name}: {value}\n" for name, value in sorted(facts.items())))
    nullable.renew()
