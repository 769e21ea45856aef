"""`make test-install` builds the archive and the wheel, and runs these."""

import os
import re
import shutil
from pathlib import Path

import pytest
from using import (
    DIST,
    LEARNED,
    ROOT,
    VERSION,
    WARNINGS,
    blocks,
    expect_cmake_programs_learn,
    expect_command_works,
    expect_notices,
    expect_python_learns,
    run,
    write_c_program,
    write_cmake_project,
)

MAJOR, MINOR, _ = map(int, VERSION.split("."))
CC = f"cc -std=c99 {WARNINGS} main.c"
SHARED = "$(pkg-config --cflags --libs pulsatrix)"


def test_c_through_pkg_config(installed):
    write_c_program()
    run(f"{CC} {SHARED} -o shared")
    assert f"[libpulsatrix.so.{MAJOR}]" in run("readelf --dynamic shared")
    assert LEARNED in run(f"LD_LIBRARY_PATH={installed}/lib ./shared")
    run(f"{CC} -static $(pkg-config --static --cflags --libs pulsatrix) -o static")
    assert LEARNED in run("./static")


def test_the_static_library_has_only_the_api_and_links_beside_another_of_rust(installed):
    names = run(f"nm --defined-only --extern-only -j {installed}/lib/libpulsatrix.a").split()
    assert "px_model_fit" in names
    assert [name for name in names if not name.startswith(("px_", "pulsatrix.o"))] == []
    Path("other.rs").write_text(
        '#[unsafe(no_mangle)] pub extern "C" fn other() {'
        " let _ = std::panic::catch_unwind(|| println!()); }"
    )
    run("rustc --crate-type=staticlib other.rs")
    write_c_program()
    run(f"{CC} -I{installed}/include -u other libother.a {installed}/lib/libpulsatrix.a -lm")
    assert LEARNED in run("./a.out")


def test_the_archive_has_the_command_and_the_notices(prefix):
    expect_command_works(prefix / "bin" / "pulsatrix")
    expect_notices((prefix / "share" / "doc" / "pulsatrix" / "NOTICES.txt").read_text())


def test_cpp_through_cmake(prefix):
    lines, _ = blocks("docs/installing.md", "cmake")
    expect_cmake_programs_learn(lines, f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.parametrize("wanted", [f"{MAJOR}.{MINOR + 1}", f"{MAJOR + 1}.0", f"0...<{VERSION}"])
def test_cmake_refuses_other_versions(prefix, wanted):
    project = "cmake_minimum_required(VERSION 3.16)\nproject(app NONE)\n"
    Path("CMakeLists.txt").write_text(f"{project}find_package(pulsatrix {wanted} REQUIRED)")
    assert f"version: {VERSION}" in run(f"cmake -B out -DCMAKE_PREFIX_PATH={prefix}", fails=True)


@pytest.mark.parametrize("part", ["MAJOR", "MINOR"])
def test_a_header_of_another_version_gives_a_clear_error(installed, part):
    for header in (installed / "include").iterdir():
        text = re.sub(rf"(#define PX_VERSION_{part}) \d+", r"\1 99", header.read_text())
        Path(header.name).write_text(text)
    write_c_program()
    write_cmake_project("")
    for build in [CC, *["c++ -std=c++17 main.cpp"] * (part == "MINOR")]:
        run(f"{build} -I. {SHARED} -Wl,-rpath,{installed}/lib")
        message = run("./a.out", fails=True)
        assert re.search(rf"header of Pulsatrix \S*99\S* but the library is {VERSION}", message)


def test_make_install_stages_what_the_archive_has(prefix, monkeypatch):
    run(f"make -C {ROOT} install DESTDIR='{Path.cwd()}/a stage' PREFIX=/opt/px LIBDIR=lib/deep")
    staged = shutil.move("a stage/opt/px", Path.cwd() / "moved")

    def names(folder):
        return sorted(path.name for path in folder.rglob("*") if not path.is_dir())

    assert names(staged) == names(prefix)
    monkeypatch.setenv("PKG_CONFIG_PATH", f"{staged}/lib/deep/pkgconfig")
    assert Path(run("pkg-config --variable=includedir pulsatrix").strip()).samefile(
        staged / "include"
    )
    assert "relative to PREFIX" in run(
        f"make -C {ROOT} install PREFIX=$PWD LIBDIR=/lib", fails=True
    )


def test_python_from_the_wheel():
    (wheel,) = DIST.glob(f"pulsatrix-{VERSION}-*.whl")
    expect_python_learns(wheel)
    (package,) = Path("clean").glob("lib/*/site-packages/pulsatrix")
    assert (package / "py.typed").exists()


def test_go(installed, monkeypatch):
    shutil.copytree(ROOT / "bindings" / "go", ".", dirs_exist_ok=True)
    # Go's cache does not notice a changed header, or a moved one.
    with Path("train.go").open("a") as source:
        source.write(f"\n// {installed} {os.getpid()}\n")
    for name, value in {"CGO_ENABLED": "1", "CC": "cc", "GOTOOLCHAIN": "local"}.items():
        monkeypatch.setenv(name, value)
    printed = run(f"go vet && go build -o train && LD_LIBRARY_PATH={installed}/lib ./train")
    assert LEARNED in printed
    assert "model handle that has been freed" in printed


def test_javascript(installed):
    printed = run(f"node {ROOT}/bindings/javascript/train.js")
    assert LEARNED in printed
    assert "model handle that has been freed" in printed
