"""A transformer that predicts the next character of any text file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Data, Objective, Task


def characters(path: Path, context: int = 64, val: float = 0.1) -> Data:
    """The end of the text is held out. An example is a window of `context` characters and the one after."""
    text = path.read_text(encoding="utf-8")
    alphabet = sorted(set(text))  # a set's own order changes from process to process
    codes = {character: code for code, character in enumerate(alphabet)}
    coded = torch.tensor([codes[character] for character in text])
    cut = int(len(coded) * (1 - val))
    return Data(
        train=TensorDataset(coded[:cut].unfold(0, context + 1, 1)),
        val=TensorDataset(coded[cut:].unfold(0, context + 1, context)),
        info={"alphabet": alphabet, "context": context},
    )


class Transformer(nn.Module):
    def __init__(self, info: Mapping[str, Any], layers: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.characters = nn.Embedding(len(info["alphabet"]), width)
        self.positions = nn.Embedding(info["context"], width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True, bias=False
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        for matrix in (each for each in self.parameters() if each.dim() > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, codes: Tensor) -> Tensor:
        length = codes.shape[1]
        hidden = self.characters(codes) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, codes.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.linear(self.norm(hidden), self.characters.weight)


class NextCharacter(Task):
    def __init__(self, model: nn.Module, sample_length: int = 500) -> None:
        super().__init__(model)
        self.sample_length = sample_length

    def loss(self, batch: list[Tensor]) -> Tensor:
        [windows] = batch
        return functional.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def objectives(self) -> dict[str, Objective]:
        matrices = [each for each in self.parameters() if each.dim() > 1]
        gains = [each for each in self.parameters() if each.dim() == 1]
        return {"loss": ([{"params": matrices}, {"params": gains, "weight_decay": 0.0}], self.loss)}

    @torch.no_grad()
    def artifacts(self, directory: Path) -> None:
        alphabet, context = self.data.info["alphabet"], self.data.info["context"]
        codes = torch.zeros(1, 1, dtype=torch.int64, device=self.run.device)
        for _ in range(self.sample_length):
            chances = self.model(codes[:, -context:])[:, -1].softmax(-1)
            codes = torch.cat([codes, torch.multinomial(chances, 1)], 1)
        sample = "".join(alphabet[code] for code in codes[0, 1:].tolist())
        (directory / "sample.txt").write_text(sample, encoding="utf-8")
