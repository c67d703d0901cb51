"""What a site puts into each kind of masked sum, and what it says beside that in the clear."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedminimax.data.partition import are_even
from fedminimax.data.schema import Summary
from fedminimax.data.summaries.entries import entries_of, shares_of
from fedminimax.federation.build_server import weighting_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import Figures, as_message
from fedminimax.sites.masks.answers import of_reply, public_bounds
from fedminimax.sites.masks.census import presence_of
from fedminimax.sites.masks.figures import addend_of
from fedminimax.sites.masks.ring import Addend
from fedminimax.sites.site.blur import blur_for
from fedminimax.sites.site.masker import BreachError, Masker
from fedminimax.sites.site.work import Work
from fedminimax.sites.wire import Message, out_of
from fedminimax.utils.entries import Key


def masked_census_key(masker: Masker, sum: pb.Sum, pool: pb.Pool) -> Message[pb.Answer]:
    clear = pb.Answer(summary=pb.Summary(), census_keys=masker.deal_census_key(pool.census, sum))
    return masker.masked(clear, Addend(), 1, sum)


def masked_presence(masker: Masker, sum: pb.Sum, pool: pb.Pool, held: Iterable[Key]) -> Message[pb.Answer]:
    entries = presence_of(held, masker.census_key(pool, sum))
    return masker.masked(pb.Answer(summary=pb.Summary()), Addend(entries=entries), 1, sum)


def masked_summary(masker: Masker, sum: pb.Sum, summary: Summary, digest: str, with_shares: bool) -> Message[pb.Answer]:
    """`digest` is that of the summary."""
    entries, sizes = entries_of(summary), np.array(masker.rows_in(sum))
    if with_shares and not are_even(sizes):
        entries |= shares_of(summary, int(sizes.max()), masker.secret_draws(digest))
    return masker.masked(pb.Answer(summary=pb.Summary()), Addend(entries=entries), 1, sum)


def masked_reply(
    masker: Masker, instruction: Message[pb.Instruction], work: Work, sites: Sequence[str]
) -> Message[pb.Answer]:
    """`sites` are all those of the study."""
    ask, sum, worker = instruction.message.ask, instruction.message.sum, work.components.worker
    if worker.budget and len(sum.members) < (sharers := worker.budget.sharers):
        raise BreachError(f"the noise is shared by {sharers} sites, and the sum has only {len(sum.members)}.")
    config, sizes = work.components.config, np.array(sum.sizes)
    # The site works out its weight by the rule that a simulation has.
    weighting = weighting_of(config, work.components.algorithm, sizes, worker.sampling.clients_per_round)
    weights = dict(zip(sites, weighting.in_cohort.tolist(), strict=True))
    share = float(weights[work.site] / np.sum([weights[name] for name in sum.members]))
    if not worker.budget:  # Noise already hides the counts.
        worker.blur = blur_for(
            weighting, sizes, work.client, config.batch_size, masker.secret_draws("the rows' factors")
        )
    answer = work.reply(instruction)
    tensors = work.decoded(instruction, answer.tensors)
    bounds = public_bounds(worker, work.request(ask, instruction.tensors), out_of("vectors", tensors))
    addend = of_reply(tensors, answer.message.reply, share, len(sum.members), bounds)
    answer.message.reply.ClearField("reports")
    return masker.masked(answer.message, addend, share, sum)


def masked_figures(masker: Masker, sum: pb.Sum, figures: Figures, work: Work) -> Message[pb.Answer]:
    clear = as_message(figures) if masker.may_share_figures(sum) else pb.Figures()
    return masker.masked(pb.Answer(figures=clear), addend_of(figures, work.questionnaire.summed_metrics), 1, sum)


def masked_training_sums(masker: Masker, instruction: Message[pb.Instruction], work: Work) -> Message[pb.Answer]:
    addend = Addend(work.training_sums(instruction.tensors))
    return masker.masked(pb.Answer(training_sums=pb.TrainingSums()), addend, 1, instruction.message.sum)
