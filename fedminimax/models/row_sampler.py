"""Drawing a table's rows, as codes, from a chain or from a GAN's generator."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.config.catalog import CHAIN
from fedminimax.errors import InputError
from fedminimax.models.building import ModelSpec, build_chain, build_gan
from fedminimax.models.chain import TableChain
from fedminimax.models.codebook import Codebook
from fedminimax.models.false_warnings import without_gradients
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

ROWS_PER_PASS = 5000


@dataclass(frozen=True)
class RowSampler:
    codebook: Codebook
    model: nn.Module
    latent_size: int

    @classmethod
    def built(cls, spec: ModelSpec, codebook: Codebook) -> "RowSampler":
        """Return the sampler of an untrained model."""
        if spec.model != CHAIN:
            return cls(codebook, build_gan(spec, (codebook.width,), classes=0), spec.latent_size)
        if len(codebook.widths) < 2:
            raise InputError("only one column is left to generate, and that takes no model. Keep more columns.")
        chain = build_chain(spec, codebook.widths, sum(codebook.sizes))
        if not codebook.estimates_levels:  # As a parameter, it would be warned of for never training.
            del chain.sharpness
            chain.sharpness = torch.zeros(len(codebook.widths))
        return cls(codebook, chain, 0)

    def codes(self, count: int, seed: int) -> Tensor:
        """Return [count, columns]. The same seed gives the same rows, and more of them begin with the fewer."""
        return torch.cat([self.piece(seed, number) for number in range(-(-count // ROWS_PER_PASS))])[:count]

    @without_gradients()
    def piece(self, seed: int, number: int) -> Tensor:
        book, weight = self.codebook, next(self.model.parameters())
        draws = stream(seed, "rows", number).random((ROWS_PER_PASS, len(book.order) + self.latent_size), np.float32)
        choices, noise = upload(draws, weight.device, weight.dtype).split([len(book.order), self.latent_size], 1)
        if isinstance(self.model, TableChain):
            columns = self._along_the_chain(self.model, choices)
        else:
            outputs = self.model.get_submodule("generator")(2 * noise - 1).split(book.widths, 1)
            columns = [_chosen(book.logits(step, own), choices[:, step]) for step, own in enumerate(outputs)]
        return torch.stack([columns[book.order.index(place)] for place in range(len(columns))], 1).cpu()

    def _along_the_chain(self, chain: TableChain, choices: Tensor) -> list[Tensor]:
        book, columns, state = self.codebook, [], None
        features, offsets = choices.new_zeros(len(choices), book.width), book.offsets(chain.offsets)
        outputs = features[:, : book.widths[0]].clone()
        for step, link in enumerate([None, *chain.generator.links]):
            if link is not None:
                outputs, state = link(features, state)
            logits = book.chain_logits(step, outputs, offsets[step], chain.sharpness[step])
            columns.append(_chosen(logits, choices[:, step]))
            features[:, book.starts[step] : book.starts[step + 1]] = book.features_of(step, columns[-1])
        return columns


def _chosen(logits: Tensor, choices: Tensor) -> Tensor:
    """Return the code in whose stretch of the probabilities each uniform number falls."""
    return (logits.softmax(1).cumsum(1)[:, :-1] <= choices[:, None]).sum(1)
