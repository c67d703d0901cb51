"""Generative adversarial networks: x is the generator and y the discriminator. One forward pass serves both.

    non-saturating   D: BCE(D(real), 1) + BCE(D(fake), 0)             G: BCE(D(fake), 1)
    relativistic     D: softplus(D(fake) − D(real))                   G: softplus(D(real) − D(fake))
    hinge            D: relu(1 − D(real)) + relu(1 + D(fake))         G: −D(fake)
    WGAN-GP          D: D(fake) − D(real) + 10·(‖∇D(mix)‖ − 1)²       G: −D(fake)

R1 and R2 add γ/2·‖∇D‖² at the real and at the fake samples to D's loss (Mescheder, Geiger, Nowozin, ICML 2018).

A conditional discriminator has an output for each class and is read at the sample's own. Fakes take the labels of the
real batch: were they of classes that the client lacks, its discriminator would learn that those classes are fake.

A table's chain has no discriminator. It descends the mean over the columns of −log p(cell | the cells before it).
"""

from fedminimax.tasks.gan.task import Gan

__all__ = ["Gan"]
