"""Every algorithm as a float64 NumPy loop over one client at a time, with derivatives worked out by hand.

It shares only the draws (cohorts, batches, round lengths) with the package. The network is `networks.small`.
"""

import numpy as np

from fedminimax.federation import sampling
from fedminimax.randomness import stream


def auc_field(z, x, positive, p):
    w1, b1, w2, b2, (a, b, alpha) = np.split(z, [12, 16, 24, 26])
    w1, w2 = w1.reshape(4, 3), w2.reshape(2, 4)
    hidden = np.tanh(x @ w1.T + b1)
    exponentials = np.exp(hidden @ w2.T + b2)
    s = exponentials[:, 1] / exponentials.sum(1)
    pos, neg = (1 - p) * positive, p * (1 - positive)
    d_score = (2 * pos * (s - a) + 2 * neg * (s - b) + 2 * (1 + alpha) * (neg - pos)) / len(x)
    d_out = np.outer(d_score * s * (1 - s), [-1, 1])
    d_hidden = d_out @ w2 * (1 - hidden**2)
    d_alpha = np.mean(2 * (neg - pos) * s) - 2 * p * (1 - p) * alpha
    scalars = [np.mean(-2 * pos * (s - a)), np.mean(-2 * neg * (s - b)), -d_alpha]
    return np.concatenate(
        [(d_hidden.T @ x).ravel(), d_hidden.sum(0), (d_out.T @ hidden).ravel(), d_out.sum(0), scalars]
    )


class Naive:
    PRIMAL = np.arange(29) < 28
    NETWORK = np.arange(29) < 26

    def __init__(self, config, x, positive, owners, z):
        self.config, self.x, self.positive, self.z = config, x, positive.astype(float), z
        self.rows = [np.flatnonzero(owners == client) for client in range(owners.max() + 1)]
        self.weights = np.array([len(rows) if config.algorithm.startswith("Fed") else 1 for rows in self.rows])
        self.c, self.c_i = np.zeros(29), np.zeros((len(self.rows), 29))
        self.anchor = self.snapshot = self.previous = z
        self.u, self.steps_taken = np.zeros(29), 0

    def field(self, z, rows):
        penalties = self.NETWORK * (self.config.l1 * np.sign(z) + self.config.l2 * z)
        return auc_field(z, self.x[rows], self.positive[rows], self.positive.mean()) + penalties

    def mean(self, phase, t, reply):
        cohort = sampling.cohort(self.config, t, phase)
        return np.average([reply(client) for client in cohort], axis=0, weights=self.weights[cohort])

    def batches(self, client, t, steps):
        size = min(self.config.batch_size, len(self.rows[client]))
        return iter(sampling.batch_rows(self.rows[client], steps, size, self.config.seed, (t, "train 1", client)))

    def rates(self, t):
        config = self.config
        eta = np.where(self.PRIMAL, config.primal_lr, config.dual_lr)
        if config.algorithm == "CDMA_ADA":
            eta = eta / (t + 1) ** config.step_exp
        if config.algorithm in ("CODA_Plus", "CODASCA"):
            eta = eta / 3 ** (t // (config.stage_steps // config.local_steps))
        if t < config.warmup_rounds:
            eta = eta * (t + 1) / config.warmup_rounds
        for milestone in config.decay_at:
            eta = eta * (config.decay_factor if t >= milestone else 1)
        return eta / (1 + t / config.decay_time) if config.decay_time else eta

    def step(self, z, direction, velocity, eta):
        config = self.config
        if config.clip and np.linalg.norm(direction) > config.clip:
            direction = direction * config.clip / np.linalg.norm(direction)
        if config.optimiser == "adam":
            count, mean, square = velocity or (0, 0, 0)
            mean = config.beta1 * mean + (1 - config.beta1) * direction
            square = config.beta2 * square + (1 - config.beta2) * direction**2
            unbiased = mean / (1 - config.beta1 ** (count + 1)), square / (1 - config.beta2 ** (count + 1))
            decayed = z - eta * config.weight_decay * self.NETWORK * z
            return decayed - eta * unbiased[0] / (np.sqrt(unbiased[1]) + 1e-8), (count + 1, mean, square)
        if config.momentum and velocity is not None:
            direction = config.momentum * velocity + (1 - config.dampening) * direction
        return z - eta * direction - eta * config.weight_decay * self.NETWORK * z, direction

    def local_update(self, client, t, steps):
        config, name, eta, z0 = self.config, self.config.algorithm, self.rates(t), self.z
        batches = self.batches(client, t, 2 * steps if name == "Extra_Step_Local_SGD" else steps)
        z, velocity, fields = z0, None, []
        for _ in range(steps):
            rows = next(batches)
            g = self.field(z, rows)
            if name in ("CDMA_ONE", "CDMA_ADA", "Scaffold_S", "Catalyst_Scaffold_S"):
                g = g - self.field(z0, rows) + self.u
            if name == "Catalyst_Scaffold_S":
                g = g + config.prox * (z - self.anchor)
            if name == "FedProx":
                g = g + config.prox * (z - z0)
            if name in ("CODA_Plus", "CODASCA"):
                g = g + config.prox * self.PRIMAL * (z - self.anchor)
            if name == "Local_SGDA_Plus":
                g = np.where(self.PRIMAL, g, self.field(np.where(self.PRIMAL, self.snapshot, z), rows))
            if name == "Extra_Step_Local_SGD":
                g = self.field(self.step(z, g, velocity, eta)[0], next(batches))
            fields.append(g)
            z, velocity = self.step(z, g - self.c_i[client] + self.c, velocity, eta)
        if name in ("CODASCA", "SCAFFOLD"):
            if config.momentum or config.clip or config.weight_decay:
                self.c_i[client] = np.mean(fields, axis=0)
            else:
                self.c_i[client] += (z0 - z) / (steps * eta) - self.c
        return z - z0

    def round(self, t):
        config, name, steps = self.config, self.config.algorithm, self.config.local_steps
        if name in ("CODA_Plus", "CODASCA") and t % (config.stage_steps // steps) == 0:
            self.anchor = self.z
        if t % config.snapshot_rounds == 0:
            self.snapshot = self.z
        if name.endswith("Scaffold_S"):
            steps = stream(config.seed, "algorithm", t, "round length").geometric(1 / steps)
        keep = 0
        if name == "CDMA_ADA" and t:
            alphas = np.where(self.PRIMAL, config.alpha, config.dual_alpha)
            keep = 1 - np.minimum(1, alphas / (t + 1) ** (2 * config.step_exp))
        self.u = keep * self.u + self.mean(
            "collect 1", t, lambda i: self.field(self.z, self.rows[i]) - keep * self.field(self.previous, self.rows[i])
        )
        old_variates = self.c_i.copy()
        update = self.mean("train 1", t, lambda client: self.local_update(client, t, steps))
        self.c = self.c + (self.c_i - old_variates).sum(0) / len(self.rows)
        self.previous, self.z = self.z, self.z + config.server_lr * update
        if name == "Catalyst_Scaffold_S":
            self.steps_taken += steps
            if self.steps_taken >= config.stage_steps:
                self.anchor, self.steps_taken = self.z, self.steps_taken % config.stage_steps

    def run(self):
        for t in range(self.config.rounds):
            self.round(t)
        return self.z
