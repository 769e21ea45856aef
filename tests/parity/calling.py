"""Calls to the library with PyTorch's tensors as operands."""

import torch


def call(px, function, *arguments):
    """Tensors are passed as views of their memory, and None as NULL."""

    def convert(argument):
        if isinstance(argument, torch.Tensor):
            return px.wrap(argument.detach().numpy())
        return px.null if argument is None else argument

    px.check(getattr(px.lib, f"px_{function}")(*map(convert, arguments)))


def constant(px, name):
    return getattr(px.lib, f"PX_{name.upper()}")


def poisoned(like):
    return torch.full(like.shape, torch.nan)


def expect_close(found, expected):
    torch.testing.assert_close(found, expected.detach(), rtol=1e-5, atol=1e-5)
