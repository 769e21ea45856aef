"""The HTML report, as a parser reads it."""

import base64
from html.parser import HTMLParser

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.errors import ArgumentError

HOSTILE = '</q></title><script>alert(1)</script><img src="x" onerror=a> &amp; 鷺'
TAGS = {
    *("meta", "style", "title", "h1", "h2", "p", "q", "b", "span", "section", "div", "img"),
    *("table", "tr", "th", "td", "figure", "figcaption", "svg", "polyline", "text"),
}


class Page(HTMLParser):
    """Each element's tag, its attributes, and the text up to the next tag."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text("utf-8"))
        assert {tag for tag, _, _ in self.elements} <= TAGS
        for _, attributes, _ in self.elements:
            assert not any(name.startswith("on") or name == "href" for name in attributes)
            assert attributes.get("src", "data:").startswith("data:")

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs), []))
        self.is_open = True

    def handle_endtag(self, tag):
        self.is_open = False

    def handle_data(self, data):
        self.text += data
        if self.elements and self.is_open:
            self.elements[-1][2].append(data)

    def texts(self, wanted):
        return ["".join(text) for tag, _, text in self.elements if tag == wanted]

    def attributes(self, wanted, name):
        return [attributes[name] for tag, attributes, _ in self.elements if tag == wanted]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.html"


def test_pictures_stand_beside_their_classes_and_maps(device, data, rng, path, tmp_path):
    model = px.Model.load_pretrained(data / "encoders" / "vit", device=device)
    x, options = rng.normal(size=(2, 3, 8, 12)).astype("f"), {"patch": 4, "removal_steps": 3}
    model.write_report(x, path, methods=["auto", "occlusion"], **options)
    page, names = Page(path), np.array(["heron", "fish", "river"])

    order = np.argsort(-model.predict(x))
    assert page.texts("q") == list(names[order[:, 0]])
    assert page.texts("td")[::3] == list(names[order].flat)
    assert page.texts("b")[1::2] == ["occlusion"] * 2 and "(the default)" in page.texts("b")[0]
    for method in ("auto", "occlusion"):
        relevance = model.explain(x, method=method, **options).relevance
        gains = [float(text.split()[0]) for text in page.text.split("Gain: ")[1:]]
        expected = [own.gain for own in model.score_explanation(x, relevance, **options)]
        assert gains[method == "occlusion" :: 2] == pytest.approx(expected, rel=0.01)
    assert [len(points.split()) for points in page.attributes("polyline", "points")] == [4] * 8
    scales = np.reshape(page.texts("text"), (2, 2, 2))
    assert (scales[:, 0] == scales[:, 1]).all(), "the plots of a sample share their scale"

    # The last picture is the second sample's last map, as px_heatmap_write draws it.
    sources = page.attributes("img", "src")
    (tmp_path / "found.png").write_bytes(base64.b64decode(sources[-1].split(",")[1]))
    px.ops.heatmap_write(relevance[1], x[1], tmp_path / "expected.png", zoom=1)
    found, expected = (
        px.ops.picture_load(tmp_path / own).numpy() for own in ("found.png", "expected.png")
    )
    assert len(sources) == 6 and np.abs(found.astype(int) - expected).max() <= 1


def test_the_text_of_users_stays_text(device, classifier, path):
    classifier.set_labels([HOSTILE, HOSTILE + "!"])
    names, x = [HOSTILE + "?", "plain"], [[0.5, -2.0]]
    classifier.write_report(x, path, title=HOSTILE, names=names, target=0, contrast=1)
    page = Page(path)
    assert page.texts("h1") == page.texts("title")[:1] == [HOSTILE]
    assert page.texts("q") == [HOSTILE, HOSTILE + "!"]
    cells, relevance = page.texts("td"), classifier.explain(x, target=0, contrast=1).relevance[0]
    assert cells[cells.index("plain") + 1] == "-2.00" and names[0] in cells
    shown = [float(own) for own in page.attributes("span", "title")]
    assert shown == pytest.approx(sorted(relevance, key=abs, reverse=True))


def test_a_reply_has_a_section_for_each_token(device, data, path):
    model = px.Model.load_pretrained(data / "gpt2", device=device)
    tokenizer = px.Tokenizer(data / "gpt2")
    prompt, reply = tokenizer.encode("<b>鷺 &"), tokenizer.encode(" heron waits")[:2]
    options = {"tokenizer": tokenizer, "prompt_length": len(prompt), "removal_steps": 2}
    model.write_report([prompt + reply], path, **options)
    page = Page(path)
    assert page.texts("q") == [tokenizer.decode([token]) for token in reply]
    assert "".join(page.texts("span")) == "<b>鷺 &" * 2 + tokenizer.decode(reply[:1])
    rows = model.explain_reply([prompt + reply], len(prompt)).relevance
    shown = [float(own) for own in page.attributes("span", "title")]
    assert shown == pytest.approx([*rows[0, :-2], *rows[1, :-1]])


def test_a_similarity_of_texts(device, data, path):
    folder = data / "encoders" / "sentences"
    model, tokenizer = px.Model.load_pretrained(folder, device=device), px.Tokenizer(folder)
    inputs = tuple(tokenizer.encode_batch(["the heron waits"]))[: model.summarize().input_count]
    other = model.predict(inputs)
    model.write_report(inputs, path, tokenizer=tokenizer, similar_to=other, removal_steps=2)
    page = Page(path)
    assert "similarity of the embeddings scores 1.00" in page.text and not page.texts("table")
    assert "".join(page.texts("span")) == "[CLS] the heron waits [SEP]"


def test_padding_is_not_shown(device, data, path):
    folder, texts = data / "encoders" / "distilbert", ["heron", "the heron waits"]
    model, tokenizer = px.Model.load_pretrained(folder, device=device), px.Tokenizer(folder)
    ids, mask, _ = tokenizer.encode_batch(texts)
    model.write_report((ids, mask), path, tokenizer=tokenizer, removal_steps=2)
    page, relevance = Page(path), model.explain((ids, mask)).relevance
    assert "".join(page.texts("span")) == "".join(f"[CLS] {text} [SEP]" for text in texts)
    shown = [float(own) for own in page.attributes("span", "title")]
    assert not mask.all() and shown == pytest.approx(relevance[mask == 1])


def test_a_report_that_fails_leaves_the_old_file(classifier, path):
    path.write_text("old")
    for words, options in [("name_count is 1", {"names": ["a"]}), ("target is 2", {"target": 2})]:
        with pytest.raises(ArgumentError, match=words):
            classifier.write_report([[1.0, 2.0]], path, **options)
    assert path.read_text() == "old"
