"""Builds and runs the programs of the manual, in the current folder."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
DIST = ROOT / "build" / "dist"
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
# What each of them prints when its model has learned XOR.
LEARNED = "accuracy 1"
WARNINGS = "-Wall -Wextra -Wpedantic -Werror"


def run(command, *, fails=False):
    """Returns all that a shell command printed."""
    done = subprocess.run(
        command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert (done.returncode != 0) == fails, f"{command}\n{done.stdout}"
    return done.stdout


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


def write_c_program():
    (program,) = blocks("README.md", "c")
    Path("main.c").write_text(program)


def write_cmake_project(lines):
    (program,) = blocks("docs/languages.md", "cpp")
    Path("main.cpp").write_text(program)
    start = "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\nset(CMAKE_CXX_STANDARD 17)\n"
    Path("CMakeLists.txt").write_text(start + lines)


def expect_cmake_programs_learn(lines, options=""):
    """`lines` make `app`. The same program is also linked statically."""
    twin = "add_executable(twin main.cpp)\ntarget_link_libraries(twin PRIVATE pulsatrix::static)\n"
    write_cmake_project(lines + twin)
    run(f"cmake -S . -B out -DCMAKE_CXX_FLAGS='{WARNINGS}' {options} && cmake --build out -j 2")
    for name, is_shared in (("app", True), ("twin", False)):
        assert LEARNED in run(f"out/{name}")
        assert ("libpulsatrix" in run(f"objdump -p out/{name} | grep NEEDED")) == is_shared


def fetching(url):
    """The manual's lines for FetchContent."""
    _, lines = blocks("docs/installing.md", "cmake")
    return lines.replace("<URL>", url)


def expect_command_works(command):
    """The README's commands, with small models in place of those that it downloads."""
    data = ROOT / "tests" / "data"
    for folder in ("docs/pictures", "data/tables"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copytree(data / "encoders" / "resnet", "resnet-50")
    shutil.copytree(data / "llama", "SmolLM2-135M-Instruct")
    lines = [
        own for own in blocks("README.md", "sh")[0].splitlines() if own.startswith("pulsatrix")
    ]
    classes, _, reply, training = (run(own.replace("pulsatrix", str(command), 1)) for own in lines)
    assert "%" in classes and reply.strip() and "recall" in training
    assert "cat.jpg" in Path("why.html").read_text()


def expect_notices(text):
    assert "\ntokenizers " in text and "Permission is hereby granted" in text


def expect_python_learns(requirement):
    """In a clean environment."""
    run(f"{sys.executable} -m venv --without-pip clean")
    run(f"{sys.executable} -m pip --python clean/bin/python install --no-compile '{requirement}'")
    expect_command_works("clean/bin/pulsatrix")
    (notices,) = Path("clean").glob("lib/*/site-packages/pulsatrix-*/*/NOTICES.txt")
    expect_notices(notices.read_text())
    for page in ("README.md", "docs/languages.md"):
        code = "".join(blocks(page, "python")).replace('"gpt2"', f'"{ROOT}/tests/data/gpt2"')
        Path("main.py").write_text(code)
        assert LEARNED in run("clean/bin/python -W error main.py")
    Path("main.py").write_text("".join(blocks("docs/graphs.md", "python")))
    assert blocks("docs/graphs.md", "text")[0] in run("clean/bin/python -W error main.py")
