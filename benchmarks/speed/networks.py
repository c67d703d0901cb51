"""Small networks as users write them, none of which has a fused form. Each reads 48 numbers as 6 tokens of 8."""

from torch import Tensor, nn

TOKENS, SIZE, WIDTH = 6, 8, 32
Shape = tuple[int, ...]


class Embedded(nn.Module):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(100, SIZE), nn.Linear(input_shape[0] * SIZE, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.table((10 * x + 50).long().clamp(0, 99)).flatten(1))


class Recurrent(nn.Module):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(SIZE, WIDTH, batch_first=True), nn.Linear(WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.view(-1, TOKENS, SIZE))[0][:, -1])


def convolutional(input_shape: Shape, outputs: int) -> nn.Module:
    layers = nn.Conv1d(TOKENS, WIDTH, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(WIDTH * SIZE, outputs)
    return nn.Sequential(nn.Unflatten(1, (TOKENS, SIZE)), *layers)


def transformer(input_shape: Shape, outputs: int) -> nn.Module:
    layers = nn.Linear(SIZE, WIDTH), nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (TOKENS, SIZE)), *layers, nn.Linear(TOKENS * WIDTH, outputs))


def tied(input_shape: Shape, outputs: int) -> nn.Module:
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(
        nn.Linear(input_shape[0], WIDTH), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(WIDTH, outputs)
    )


def frozen(input_shape: Shape, outputs: int) -> nn.Module:
    layers = nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    return nn.Sequential(nn.Linear(input_shape[0], WIDTH).requires_grad_(False), *layers)
