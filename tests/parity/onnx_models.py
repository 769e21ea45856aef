"""Models that users export from PyTorch, at sizes that are quick to run.

Each builder returns a module, a function from a size to its inputs, and the variable axes of those.
"""

import warnings

import timm
import torch
import transformers as hf
from torch import nn

BATCH = {0: "batch"}
TEXT = {0: "batch", 1: "length"}
PICTURE = {0: "batch", 2: "height", 3: "width"}
SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}


class Named(nn.Module):
    """Passes its inputs to a model of transformers by name, and returns the first result."""

    def __init__(self, model, *names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, a, b=None):
        return self.model(**dict(zip(self.names, (a, b), strict=False)), **self.settings)[0]


def pictures(side, axes=BATCH):
    def make(size):
        extra = 32 * size if axes is PICTURE else 0
        return [torch.randn(2 + size, 3, side + extra, side + 2 * extra)]

    return make, [axes]


def tokens(masked=True):
    def make(size):
        ids = torch.randint(3, 100, (2 + size, 9 + 4 * size))
        mask = torch.ones_like(ids)
        mask[0, -3:] = 0
        return [ids, mask] if masked else [ids]

    return make, [TEXT] * (1 + masked)


def text(model_class, config, masked=True, attention="sdpa", **settings):
    config._attn_implementation = attention
    names = ("input_ids", "attention_mask")
    return Named(model_class(config), *names, **settings), *tokens(masked)


def picture(name, side=64, axes=PICTURE, **settings):
    return timm.create_model(name, num_classes=10, **settings), *pictures(side, axes)


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()

        def block(inputs, outputs):
            layers = []
            for channels in (inputs, outputs):
                layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False)]
                layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.middle = block(2 * width, 4 * width)
        self.spread = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        first = self.down[0](x)
        second = self.down[1](nn.functional.max_pool2d(first, 2))
        x = self.middle(nn.functional.max_pool2d(second, 2))
        x = self.up[0](torch.cat([self.spread(x), second], 1))
        x = nn.functional.interpolate(x, size=first.shape[2:], mode="bilinear")
        return self.head(self.up[1](torch.cat([x, first], 1)))


class Tagger(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.cells = cell(16, 24, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(48, 7)

    def forward(self, ids):
        return self.head(self.cells(self.embedding(ids))[0]).log_softmax(-1)


class Continued(nn.Module):
    """An LSTM that takes a state, and whose last state counts too."""

    def __init__(self):
        super().__init__()
        self.cells = nn.LSTM(5, 6, batch_first=True)

    def forward(self, x, state):
        y, (hidden, cell) = self.cells(x, (state[None], 2 * state[None]))
        return y.mean(1) + hidden[0] * cell[0]


def continued():
    def make(size):
        return [torch.randn(2 + size, 4 + size, 5), torch.randn(2 + size, 6)]

    return Continued(), make, [TEXT, BATCH]


def diffusion_block():
    layers = [nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(4, 16)]
    layers += [nn.SiLU(), nn.Conv2d(16, 16, 3, 2), nn.InstanceNorm2d(16, affine=True)]
    layers += [nn.PReLU(16), nn.PixelShuffle(2), nn.Upsample(scale_factor=1.5), nn.Mish()]
    return nn.Sequential(*layers, nn.AvgPool2d(3, 2, 1, ceil_mode=True)), *pictures(16, PICTURE)


def whisper(part):
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny")
    if part == "encoder":
        encoder = Named(model.encoder, "input_features")
        return encoder, lambda size: [torch.randn(2 - size, 80, 3000)], [BATCH]

    def make(size):
        return [torch.randint(100, (2 + size, 5 + size)), torch.randn(2 + size, 30 + size, 384)]

    decoder = Named(model.decoder, "input_ids", "encoder_hidden_states", use_cache=False)
    return decoder, make, [TEXT, {0: "batch", 1: "frames"}]


def wav2vec2():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    model = Named(hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SMALL, **convolutions)), "input_values")
    return model, lambda size: [torch.randn(2 + size, 400 + 70 * size)], [TEXT]


def gpt2(**settings):
    # The older exporter stores a tied table twice, and each copy then has its own gradient.
    sizes = {"vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    config = hf.GPT2Config(**sizes, tie_word_embeddings=False)
    return text(hf.GPT2LMHeadModel, config, use_cache=False, **settings)


def bert(**settings):
    return text(
        hf.BertForSequenceClassification, hf.BertConfig(vocab_size=100, **SMALL), **settings
    )


def llama():
    config = hf.LlamaConfig(vocab_size=100, **SMALL, num_key_value_heads=2)
    return text(hf.LlamaForCausalLM, config, use_cache=False)


def t5():
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return text(hf.T5EncoderModel, config, attention="eager")


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=32, patch_size=8))
    return Named(model, "pixel_values"), *pictures(32)


def segformer():
    config = hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], num_labels=3)
    model = Named(hf.SegformerForSemanticSegmentation(config), "pixel_values")
    return model, *pictures(64, PICTURE)


def torch_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation="gelu")
    model = nn.TransformerEncoder(layer, 2)
    # The layers start as copies, whose equal weights an exporter would store once.
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    return model, lambda size: [torch.randn(2 + size, 6, 32)], [BATCH]


BUILDERS = {
    "bert": bert,
    "bert-eager": lambda: bert(attention="eager"),
    "roberta": lambda: text(hf.RobertaModel, hf.RobertaConfig(vocab_size=100, **SMALL)),
    "gpt2": gpt2,
    "gpt2-unmasked": lambda: gpt2(masked=False),
    "gpt2-eager": lambda: gpt2(attention="eager"),
    "llama": llama,
    "t5": t5,
    "vit": vit,
    "torch-encoder": torch_encoder,
    "whisper-encoder": lambda: whisper("encoder"),
    "whisper-decoder": lambda: whisper("decoder"),
    "wav2vec2": wav2vec2,
    "segformer": segformer,
    "resnet": lambda: picture("resnet18"),
    "mobilenet": lambda: picture("mobilenetv3_small_100"),
    "efficientnet": lambda: picture("tf_efficientnet_b0", axes=BATCH),
    "convnext": lambda: picture("convnext_atto"),
    "densenet": lambda: picture("densenet121", block_config=(1, 2, 2, 1)),
    "swin": lambda: picture(
        "swin_tiny_patch4_window7_224", 56, BATCH, img_size=56, depths=(2, 2), num_heads=(3, 6)
    ),
    "unet": lambda: (UNet(), *pictures(32, PICTURE)),
    "diffusion-block": diffusion_block,
    "lstm": lambda: (Tagger(nn.LSTM), *tokens(masked=False)),
    "gru": lambda: (Tagger(nn.GRU), *tokens(masked=False)),
    "lstm-with-state": continued,
}


def build(name):
    """Vectors start as ones and zeros, which would hide a mistake in them."""
    torch.manual_seed(0)
    module, make, axes = BUILDERS[name]()
    with torch.no_grad():
        for key, vector in module.state_dict().items():
            if vector.ndim == 1 and vector.is_floating_point():
                vector += 0.1 * torch.rand_like(vector) * ("var" in key or torch.randn_like(vector))
    return module.eval(), make, axes


def export(module, inputs, axes, path, exporter):
    """`exporter` is "dynamo", or "script" with the opset, as in "script-14"."""
    names = [f"input_{index}" for index in range(len(inputs))]
    if exporter == "dynamo":
        settings = {"dynamo": True, "dynamic_shapes": tuple(axes), "verbose": False}
    else:
        settings = {"dynamo": False, "dynamic_axes": dict(zip(names, axes, strict=True))}
        settings["opset_version"] = int(exporter.removeprefix("script-"))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(inputs), path, input_names=names, **settings)
