"""The workloads' models in PyTorch, for pfl and Flower."""

import numpy as np
import torch
from torch import nn

from experiments.benchmark.workloads import VOCABULARY


class _Sequences(nn.Module):
    """A recurrent layer that returns its outputs without its last states."""

    def __init__(self, recurrent: nn.RNNBase) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.recurrent(x)[0]


class _CausalBlock(nn.TransformerEncoderLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return super().forward(x, mask, is_causal=True)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, filters: int, is_first: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *([] if is_first else _norm_relu(channels)),
            *(_convolution(channels, filters, 3), *_norm_relu(filters)),
            _convolution(filters, filters, 3),
        )
        widening = [_convolution(channels, filters, 1), _norm(filters)]
        self.shortcut = nn.Sequential(*(widening if channels != filters else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.body(x)


class Classifier(nn.Sequential):
    weight_decay = 0.0

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(x).flatten(0, -2), y.flatten())


def build(name: str) -> Classifier:
    """Initialises as Keras does, so that every system learns at a like pace."""
    torch.manual_seed(0)
    if name == "resnet":
        return _resnet()
    network = _layers(name)
    for key, parameter in network.named_parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
        elif "bias" in key:
            nn.init.zeros_(parameter)
    return network


def _layers(name: str) -> Classifier:
    if name == "mlp":
        return Classifier(
            nn.Flatten(),
            *(nn.Linear(784, 200), nn.ReLU(inplace=True)),
            *(nn.Linear(200, 200), nn.ReLU(inplace=True)),
            nn.Linear(200, 10),
        )
    if name in ("cnn", "cifar"):
        channels, pooled_side = (1, 12) if name == "cnn" else (3, 14)
        # Channels-last is PyTorch's advice for convolutions on a CPU.
        return Classifier(
            *(nn.Conv2d(channels, 32, 3), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 3), nn.ReLU(inplace=True)),
            *(nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(pooled_side**2 * 64, 128), nn.ReLU(inplace=True)),
            nn.Linear(128, 10),
        ).to(memory_format=torch.channels_last)
    if name == "dense":
        return Classifier(
            *(nn.Linear(48, 256), nn.ReLU(inplace=True)),
            *(nn.Linear(256, 128), nn.ReLU(inplace=True)),
            nn.Linear(128, 10),
        )
    if name == "cnn5":
        return Classifier(
            *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(7 * 7 * 64, 512), nn.ReLU(inplace=True)),
            nn.Linear(512, 10),
        ).to(memory_format=torch.channels_last)
    if name == "strided":
        stack: list[nn.Module] = []
        for channels, filters, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 128, 2)):
            stack += [nn.Conv2d(channels, filters, 3, stride, 1), nn.GroupNorm(8, filters, 1e-3)]
            stack.append(nn.ReLU(inplace=True))
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
        return Classifier(*stack, *head).to(memory_format=torch.channels_last)
    if name == "gru":
        recurrent = _Sequences(nn.GRU(32, 192, batch_first=True))
        return Classifier(nn.Embedding(VOCABULARY, 32), recurrent, nn.Linear(192, VOCABULARY))
    if name == "transformer":
        options = {"dropout": 0.0, "layer_norm_eps": 1e-3, "batch_first": True}
        blocks = [_CausalBlock(64, 4, 256, **options) for _ in range(2)]
        return Classifier(nn.Embedding(VOCABULARY, 64), *blocks, nn.Linear(64, VOCABULARY))
    return Classifier(
        nn.Embedding(VOCABULARY, 8),
        _Sequences(nn.LSTM(8, 256, num_layers=2, batch_first=True)),
        nn.Linear(256, VOCABULARY),
    )


def _resnet() -> Classifier:
    """fedtrain's `resnet18_gn`, layer for layer."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    head = nn.Linear(512, 10)
    nn.init.normal_(head.weight, std=0.01)
    nn.init.zeros_(head.bias)
    network = Classifier(
        *(_convolution(3, 64, 7, stride=2), *_norm_relu(64), nn.MaxPool2d(3, 2, padding=1)),
        *(_ResidualBlock(widths[i], widths[i + 1], is_first=i == 0) for i in range(8)),
        *(*_norm_relu(512), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head),
    )
    network.weight_decay = 2e-4  # The gradient of its L2 penalty, which fused SGD adds for free.
    return network.to(memory_format=torch.channels_last)


def _convolution(channels: int, filters: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(channels, filters, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-3)


def _norm_relu(channels: int) -> list[nn.Module]:
    return [_norm(channels), nn.ReLU(inplace=True)]


def as_tensors(x: np.ndarray, y: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.from_numpy(x)
    if features.ndim == 4:
        features = features.permute(0, 3, 1, 2)
    return features, torch.from_numpy(y).long()
