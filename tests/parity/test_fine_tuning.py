"""Twenty steps with each option against PyTorch, and adapters against peft in both directions."""

import numpy as np
import peft
import pytest
import torch
import transformers
from downloads import download
from huggingface_hub import hf_hub_download
from torch.nn import functional

import pulsatrix as px
from bench.workload import ROOT

DATA, STEPS = ROOT / "tests" / "data", 20
WEIGHTS = torch.tensor([0.2, 1.0, 3.0])
NO_DROPOUT = px.constants.PRETRAINED_NO_DROPOUT


def networks():
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    ours = px.Model()
    ours.dense(ours.dense(ours.input([5]), 8, activation="tanh", name="0"), 3, name="2")
    for name, parameter in theirs.named_parameters():
        ours.parameters(name)[:] = parameter.detach().numpy()
    return ours, theirs


def follow(our_step, their_loss, optimizer, tolerance=2e-5):
    ours, theirs = [], []
    for _ in range(STEPS):
        ours.append(our_step())
        loss = their_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, tolerance)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("loss", "kind", "options", "their_options"),
    [
        ("cross_entropy", "classes", {"class_weights": WEIGHTS.tolist()}, {"weight": WEIGHTS}),
        ("cross_entropy", "classes", {"label_smoothing": 0.1}, {"label_smoothing": 0.1}),
        *(
            (
                "cross_entropy",
                kind,
                {"class_weights": WEIGHTS.tolist(), "label_smoothing": 0.2},
                {"weight": WEIGHTS, "label_smoothing": 0.2},
            )
            for kind in ("classes", "shares")
        ),
        ("cross_entropy", "shares", {}, {}),
        ("bce_with_logits", "shares", {"positive_weight": 4}, {"pos_weight": torch.tensor(4.0)}),
        (
            "bce_with_logits",
            "shares",
            {"positive_weights": WEIGHTS.tolist(), "class_weights": [3, 2, 1]},
            {"pos_weight": WEIGHTS, "weight": torch.tensor([3.0, 2, 1])},
        ),
        ("mse", "shares", {}, {}),
        ("l1", "shares", {}, {}),
        ("huber", "shares", {"huber_delta": 0.3}, {"delta": 0.3}),
    ],
)
def test_losses(loss, kind, options, their_options, reduction):
    (ours, theirs), x = networks(), torch.randn(16, 5)
    targets = torch.randn(16, 3).softmax(1) if kind == "shares" else torch.randint(3, (16,))
    if kind == "classes":
        targets[::5] = -100
    ours.set_loss_options(reduction=reduction, **options)
    names = {
        "cross_entropy": "cross_entropy",
        "bce_with_logits": "binary_cross_entropy_with_logits",
    }
    function = getattr(functional, names.get(loss, f"{loss}_loss"))
    optimizer = px.Optimizer("adamw", learning_rate=0.01)
    follow(
        lambda: ours.train_step(optimizer, loss, x, targets),
        lambda: function(theirs(x), targets, reduction=reduction, **their_options),
        torch.optim.AdamW(theirs.parameters(), 0.01),
    )


@pytest.mark.parametrize("method", ["SGD", "Adam", "AdamW"])
def test_groups_with_two_outputs_and_recomputation(method):
    (ours, theirs), x, classes, y = (
        networks(),
        torch.randn(16, 5),
        torch.randint(3, (16,)),
        torch.randn(16, 8),
    )
    ours.set_outputs([ours.find_node("2"), ours.find_node("0")])
    ours.set_output_loss(0, "cross_entropy", 1, class_weights=WEIGHTS.tolist())
    ours.set_output_loss(1, "mse", 0.3, reduction="mean")
    ours.set_recompute(True)
    optimizer = px.Optimizer(method.lower(), learning_rate=0.01, weight_decay=0.1, momentum=0)
    optimizer.set_group("2", 5, 0.3)
    optimizer.set_group("*.bias", 0.5, 0)
    groups = [
        {"params": [theirs[0].weight]},
        {"params": [theirs[2].weight], "lr": 0.05, "weight_decay": 0.3},
        {"params": [theirs[0].bias, theirs[2].bias], "lr": 0.005, "weight_decay": 0},
    ]
    follow(
        lambda: ours.train_step(optimizer, "per_output", x, (classes, y)),
        lambda: (
            functional.cross_entropy(theirs(x), classes, WEIGHTS)
            + 0.3 * functional.mse_loss(theirs[:2](x), y)
        ),
        getattr(torch.optim, method)(groups, 0.01, weight_decay=0.1),
    )


def test_class_scores_are_those_of_scikit_learn():
    from sklearn import metrics

    (ours, theirs), x, classes = networks(), 3 * torch.randn(3000, 5), torch.randint(3, (3000,))
    scores, predicted = ours.evaluate_classes(x, classes), theirs(x).argmax(1)
    assert np.array_equal(scores.confusion, metrics.confusion_matrix(classes, predicted))
    expected = metrics.precision_recall_fscore_support(classes, predicted, zero_division=0)[:3]
    np.testing.assert_allclose([scores.precision, scores.recall, scores.f1], expected, 1e-12)


@pytest.mark.filterwarnings("error:.*adapter keys", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "targets", "task"),
    [
        ("llama", ["q_proj", "v_proj"], "CausalLM"),
        ("gpt2", ["c_attn", "mlp.c_proj"], "CausalLM"),
        ("encoders/distilbert", ["q_lin", "v_lin"], "SequenceClassification"),
        ("encoders/xlm-roberta", ["query", "output.dense"], "SequenceClassification"),
        ("encoders/sentences", ["key", "intermediate.dense"], "SequenceClassification"),
        ("encoders/bert", ["all-linear"], "TokenClassification"),
        ("encoders/vit", ["q_proj", "value", "output.dense"], "ImageClassification"),
        ("encoders/dinov2", ["all-linear"], "ImageClassification"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"], "CausalLM"),
    ],
)
def test_peft_trains_our_adapter_alike_and_we_load_its_result(name, targets, task, tmp_path):
    folder = DATA / name if (DATA / name).exists() else download(name)
    classes, ids = 0 if task == "CausalLM" else 3, torch.randint(5, 50, (2, 9))

    def load_ours():
        return px.Model.load_pretrained(folder, classes=classes, flags=NO_DROPOUT)

    ours = load_ours()
    inputs = (ids, torch.ones_like(ids), torch.zeros_like(ids))[: ours.summarize().input_count]
    if task == "ImageClassification":
        inputs = (torch.randn(2, *ours.input_shape()[1:]),)
    labels = torch.randint(3, ours.predict(inputs).shape[:-1])
    ours.add_lora(targets, rank=4, alpha=8)
    ours.save_adapter(tmp_path / "ours")

    options = {"num_labels": classes} if classes else {}
    base = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
        folder, dtype=torch.float32, **options
    )
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True).eval()

    def logits():
        if task == "ImageClassification":
            return theirs(pixel_values=inputs[0]).logits
        return theirs(input_ids=ids, attention_mask=torch.ones_like(ids)).logits

    optimizer = px.Optimizer("adamw", learning_rate=2e-4, eps=1e-5)
    follow(
        lambda: ours.train_step(optimizer, "cross_entropy", inputs, labels),
        lambda: functional.cross_entropy(logits().flatten(0, -2), labels.flatten()),
        torch.optim.AdamW(
            [own for own in theirs.parameters() if own.requires_grad], 2e-4, eps=1e-5
        ),
        1e-4,
    )
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    again, expected = load_ours(), logits().detach().numpy()
    again.load_adapter(tmp_path / "theirs")
    np.testing.assert_allclose(again.predict(inputs), expected, 0, 2e-5 * np.abs(expected).max())


def test_an_adapter_on_four_bits_learns_in_a_quarter_of_the_memory():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = np.resize(px.Tokenizer(folder).encode((DATA / "text.txt").read_text()), (4, 129))

    def train(steps, quantization):
        device = px.Device("cpu")
        model = px.Model.load_pretrained(folder, device=device, quantization=quantization)
        if quantization != "none":
            model.add_lora(["q_proj", "v_proj"], alpha=16)
        optimizer = px.Optimizer("adamw", device=device, learning_rate=2e-3)
        losses = [
            model.train_step(optimizer, "cross_entropy", tokens[:, :-1], tokens[:, 1:])
            for _ in range(steps)
        ]
        return losses, device.memory_stats().peak_bytes

    (losses, adapter_bytes), (_, full_bytes) = train(12, "q4_0"), train(1, "none")
    print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}, {adapter_bytes >> 20}/{full_bytes >> 20} MiB")
    assert losses[-1] < losses[0] / 2
    assert adapter_bytes < full_bytes / 4


def test_an_imported_model_trains_and_merges_an_adapter_as_its_folder_does(tmp_path):
    """The published file stores its dense weights as (inputs, outputs)."""
    imported = px.Model.load_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    loaded = px.Model.load_pretrained(folder, flags=NO_DROPOUT)
    loaded.set_outputs([loaded.find_node("last_hidden_state")])
    loaded.add_lora(["query", "intermediate.dense"], rank=4)
    loaded.save_adapter(tmp_path)
    imported.load_adapter(tmp_path)
    inputs = tuple(px.Tokenizer(folder).encode_batch(["The heron stands in the river.", "No"]))
    targets, losses = torch.randn(*inputs[0].shape, 384), []
    for model in (imported, loaded):
        optimizer = px.Optimizer("adamw", eps=1e-4)
        losses.append([model.train_step(optimizer, "mse", inputs, targets) for _ in range(STEPS)])
    np.testing.assert_allclose(*losses, 1e-4)
    assert losses[0][-1] < losses[0][0]
    imported.merge_adapter()
    np.testing.assert_allclose(imported.predict(inputs), loaded.predict(inputs), 0, 1e-3)
