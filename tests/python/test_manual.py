"""The manual's programs run as they are printed, and its links resolve.

A guide is a page that docs/README.md lists before its reference section. Its first code block is
a whole program. The blocks of Python on a page are one program, and so is each block of C or C++
that has a `main`. A block marked `text` is output, which those programs must print.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pulsatrix as px

ROOT = Path(__file__).resolve().parent.parent.parent
DOCS = ROOT / "docs"
DATA = ROOT / "tests" / "data"
BUILT = Path(os.environ["PULSATRIX_LIBRARY"]).resolve().parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
LINK = re.compile(r"\]\(([^)\s]+)\)")

# The names that the guides use, and the small stand-ins that they get here.
STAND_INS = {
    "gpt2": DATA / "gpt2",
    "resnet-50": DATA / "encoders" / "resnet",
    "distilbert-base-uncased": DATA / "encoders" / "distilbert",
    "all-MiniLM-L6-v2": DATA / "encoders" / "sentences",
    "cat.jpg": DATA / "orange.jpg",
    "data": ROOT / "data",
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# As in examples-c/mpi.cmake: shared memory and loopback only, on any number of cores, and as root.
LOCAL_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm_rsh_agent": "false",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}

# What a guide prints where that depends on the weights or on rounding, so the page cannot show it.
PRINTS = {
    "start.md": r"^training accuracy [7-9]\d.*\ntest accuracy [7-9]\d.*\npredicted class \d",
    "command.md": r"(?s)heron.*recall.*good",
    "languages.md": r"(?s)^accuracy 1\n.*\naccuracy 1\.0\n",
    "language-models.md": r"(?s)^reply: .+\nloss: \d\.\d\d\n",
    "quantized.md": r"(?s)^reply: .+q5_0",
    "encoders.md": r"^closest: (The car|Buy milk|The heron)",
    "images.md": r"^(heron|fish|river): \d+%\n",
    "sequences.md": r"^accuracy (9\d|100)%\n",
    "training.md": r"^stopped after \d\d? more epochs: \w+\nvalidation accuracy (9\d|100)%\n",
    "fine-tuning.md": r"^recall of each class: \[[\d.]+ +[\d.]+ *\]\n",
    "explaining.md": r"^method: cp_lrp_gamma\nfaithfulness: -?\d+\.\d\d\n",
    "deploying.md": r"^class [0-2] of 3\n",
    "conversations.md": r"(?s)^> What is .+\n> And of Japan\?\n.+(\n- .+){3}",
    "gpu.md": r"^running on .+\naccuracy 1\.0\n",
}
# The files that a guide says it writes.
WRITES = {
    "start.md": ["fashion.safetensors"],
    "command.md": ["why.html", "reviewer/model.safetensors"],
    "language-models.md": ["tuned/model.safetensors", "tuned/tokenizer.json"],
    "onnx.md": ["tuned.onnx"],
    "data.md": ["predictions.csv", "reasons.csv"],
    "fine-tuning.md": ["adapter/adapter_model.safetensors"],
    "distributed.md": ["model.safetensors"],
    "explaining.md": ["why.png", "why.html"],
}


def listed(text):
    return re.findall(r"(?m)^\| \[[^]]+\]\(([\w/-]+\.md)\)", text)


def guides():
    before_reference, _ = (DOCS / "README.md").read_text().split("\n## Reference\n")
    # Its commands build the library, and tests/install runs them.
    return [page for page in listed(before_reference) if page != "installing.md"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The stand-ins that tests/data lacks."""
    folder = tmp_path_factory.mktemp("made")
    px.Model.load_pretrained(STAND_INS["resnet-50"]).save_onnx(folder / "resnet-50.onnx")

    # The tiny Llama has no chat template, and is too narrow to be quantized.
    chat = folder / "SmolLM2-135M-Instruct"
    chat.mkdir()
    config = json.loads((DATA / "llama" / "config.json").read_text())
    config |= {"hidden_size": 32, "head_dim": 8, "max_position_embeddings": 2048}
    (chat / "config.json").write_text(json.dumps(config))
    model = px.Model.load_pretrained(chat, flags=px.constants.PRETRAINED_FROM_SCRATCH)
    model.save_pretrained(chat)
    px.Tokenizer(DATA / "llama").save(chat)
    (chat / "chat_template.jinja").write_text(TEMPLATE)

    rows = [
        f"{text} {n},{label}" for n in range(10) for text, label in [("a", "good"), ("b", "bad")]
    ]
    (folder / "reviews.csv").write_text("\n".join(["text,label", *rows, ""]))
    return {path.name: path for path in folder.iterdir()}


def run(*command):
    environment = {
        **os.environ,
        **LOCAL_MPI,
        "PATH": f"{BUILT}{os.pathsep}{os.environ['PATH']}",
        "PULSATRIX_LIBRARY": str(BUILT / "libpulsatrix.so"),
        "PYTHONPATH": str(Path(px.__file__).resolve().parent.parent),
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_compiled(language, code):
    compiler, standard, launcher = ("cc", "c99", []) if language == "c" else ("c++", "c++17", [])
    if "pulsatrix_mpi.h" in code:
        if not shutil.which("mpicc") and "CI" not in os.environ:
            pytest.skip("needs MPI")
        compiler, launcher = "mpicc", ["mpirun", "-n", "2"]
    Path(f"main.{language}").write_text(code)
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'include'}"]
    libraries = [f"-L{BUILT}", "-lpulsatrix", f"-Wl,-rpath,{BUILT}"]
    run(compiler, *flags, f"main.{language}", *libraries, "-o", "main")
    return run(*launcher, "./main")


def is_compiled_program(language, code):
    return language in ("c", "cpp") and "int main(" in code


def run_programs(blocks):
    """Returns all that a guide's programs print."""
    (language, code), printed = blocks[0], ""
    if language == "sh":
        printed += run("sh", "-ec", code)
    printed += "".join(run_compiled(*block) for block in blocks if is_compiled_program(*block))
    if script := "".join(code for language, code in blocks if language == "python"):
        Path("main.py").write_text(script)
        printed += run(sys.executable, "-W", "error", "main.py")
    return printed


@pytest.mark.parametrize("page", guides())
def test_a_guide_opens_with_a_program_that_runs(page, made, tmp_path, monkeypatch):
    blocks = FENCE.findall((DOCS / page).read_text())
    assert blocks, "the guide has no program"
    language, code = blocks[0]
    is_script = language == "sh" or (language == "python" and "import pulsatrix" in code)
    assert is_script or is_compiled_program(language, code), "the first block is a fragment"
    shown = [code for language, code in blocks if language == "text"]
    assert shown or page in PRINTS, "nothing says what the program prints"

    monkeypatch.chdir(tmp_path)
    for name, target in (STAND_INS | made).items():
        Path(name).symlink_to(target)
    printed = run_programs(blocks)

    for output in shown:
        assert output in printed
    if page in PRINTS:
        assert re.search(PRINTS[page], printed), printed
    for name in WRITES.get(page, []):
        assert Path(name).stat().st_size > 0


def test_the_index_lists_every_page_once():
    pages = [str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md")]
    assert sorted([*listed((DOCS / "README.md").read_text()), "README.md"]) == sorted(pages)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """Those that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    known, broken = {}, []
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if anchor and target.is_file() and target not in known:
            known[target] = anchors(target)
        if not target.exists() or (anchor and anchor not in known.get(target, ())):
            broken.append(link)
    assert broken == []
