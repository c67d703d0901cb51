"""Every algorithm as a float64 NumPy loop over one client at a time, with derivatives worked out by hand.

It shares only the draws (cohorts, batches, round lengths) with the package. The network is `networks.small`.
"""

import numpy as np

from fedminimax.federation import sampling
from fedminimax.utils.randomness import stream

BY_SAMPLES = ("FedAvg", "FedProx", "FedGAN", "FedAdam")
WITH_DIRECTION = ("Momentum_Local_SGDA", "FedSGDA_M")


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
        self.weights = np.array([len(rows) if config.algorithm in BY_SAMPLES else 1 for rows in self.rows])
        self.c, self.c_i = np.zeros(29), np.zeros((len(self.rows), 29))
        self.multipliers = self.c_i.copy()
        self.anchor = self.snapshot = self.previous = z
        self.u, self.steps_taken = np.zeros(29), 0
        self.usual_steps = int(np.mean([int(end) for end in str(config.local_steps).split(":")]))
        self.d, self.d_i, self.ends = None, {}, []
        self.m, self.v = 0, config.server_tau**2

    def field(self, z, rows):
        penalties = self.NETWORK * (self.config.l1 * np.sign(z) + self.config.l2 * z)
        return auc_field(z, self.x[rows], self.positive[rows], self.positive.mean()) + penalties

    def mean(self, phase, t, reply):
        cohort = sampling.cohort(self.config, t, phase)
        return np.average([reply(client) for client in cohort], axis=0, weights=self.weights[cohort])

    def batches(self, client, t, steps, phase="train 1"):
        size = min(self.config.batch_size, len(self.rows[client]))
        return iter(sampling.batch_rows(self.rows[client], steps, size, self.config.seed, (t, phase, client)))

    def field_at_start(self, client, t):
        return self.field(self.z, next(self.batches(client, t, 1, "round")))

    def rates(self, t):
        config = self.config
        eta = np.where(self.PRIMAL, config.primal_lr, config.dual_lr)
        if config.algorithm == "CDMA_ADA":
            eta = eta / (t + 1) ** config.step_exp
        if config.algorithm in ("CODA_Plus", "CODASCA"):
            eta = eta / 3 ** (t // (config.stage_steps // self.usual_steps))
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
            return decayed - eta * unbiased[0] / (np.sqrt(unbiased[1]) + config.adam_epsilon), (count + 1, mean, square)
        if config.momentum and velocity is not None:
            direction = config.momentum * velocity + (1 - config.dampening) * direction
        return z - eta * direction - eta * config.weight_decay * self.NETWORK * z, direction

    def local_update(self, client, t, steps):
        config, name, eta, z0 = self.config, self.config.algorithm, self.rates(t), self.z
        batches = self.batches(client, t, 2 * steps if name == "Extra_Step_Local_SGD" else steps)
        z, velocity, fields = z0, None, []
        for _ in range(steps):
            rows = self.rows[client] if name == "FedGDA_GT" else next(batches)
            g = self.field(z, rows)
            if name in ("CDMA_ONE", "CDMA_ADA", "Scaffold_S", "Catalyst_Scaffold_S", "FedGDA_GT"):
                g = g - self.field(z0, rows) + self.u
            if name == "SAGDA":
                g = g - self.field_at_start(client, t) + self.u
            if name == "Catalyst_Scaffold_S":
                g = g + config.prox * (z - self.anchor)
            if name == "FedMM":
                g = g + config.prox * (z - z0) + self.multipliers[client]
            if name == "FedProx":
                g = g + config.prox * (z - z0)
            if name in ("CODA_Plus", "CODASCA"):
                bound = np.where(self.PRIMAL, config.clip_value or np.inf, np.inf)
                g = g.clip(-bound, bound) + config.prox * self.PRIMAL * (z - self.anchor)
            if name in ("Local_SGDA_Plus", "FedSGDA_Plus"):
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
        if name == "FedMM":
            self.multipliers[client] += config.prox * (z - z0)
            return z - z0 + self.multipliers[client] / (config.prox * 1.02 ** (t / 100))
        return z - z0

    def update_along_direction(self, client, t, steps):
        config, eta = self.config, self.rates(t)
        z, velocity, d = self.z, None, self.field_at_start(client, t) if self.d is None else self.d
        for rows in self.batches(client, t, steps):
            stepped, velocity = self.step(z, d, velocity, eta)
            if config.algorithm == "FedSGDA_M":
                keep = 1 - np.minimum(1, np.where(self.PRIMAL, config.alpha, config.dual_alpha))
                z, d = stepped, self.field(stepped, rows) + keep * (d - self.field(z, rows))
            else:
                z = z + config.alpha * (stepped - z)
                weight = config.tracking_rate * config.alpha
                d = (1 - weight) * d + weight * self.field(z, rows)
        self.d_i[client] = d
        return z - self.z

    def round(self, t):
        config, name, steps = self.config, self.config.algorithm, self.usual_steps
        if name in ("CODA_Plus", "CODASCA") and t % (config.stage_steps // steps) == 0:
            stage = self.ends[-(config.stage_steps // steps) :]
            self.anchor = np.mean(stage, axis=0) if t and config.stage_anchor == "mean" else self.z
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
        if name == "SAGDA":
            self.u = self.mean("collect 1", t, lambda client: self.field_at_start(client, t))
        old_variates = self.c_i.copy()
        local = self.update_along_direction if name in WITH_DIRECTION else self.local_update
        sizes = np.array([len(rows) for rows in self.rows])
        own = sampling.step_counts(config, t, np.arange(len(sizes)), sizes)
        own = [steps] * len(sizes) if name.endswith("Scaffold_S") else own
        if name == "Fed_Norm_SGDA":
            update = self.mean("train 1", t, own.item) * self.mean("train 1", t, lambda i: local(i, t, own[i]) / own[i])
        else:
            update = self.mean("train 1", t, lambda client: local(client, t, own[client]))
        self.c = self.c + (self.c_i - old_variates).sum(0) / len(self.rows)
        if name in WITH_DIRECTION:
            self.d = self.mean("train 1", t, self.d_i.get)
        if name == "FedAdam":
            self.m = config.server_beta1 * self.m + (1 - config.server_beta1) * update
            self.v = config.server_beta2 * self.v + (1 - config.server_beta2) * update**2
            update = self.m / (np.sqrt(self.v) + config.server_tau)
        server_rates = np.where(self.PRIMAL, config.server_lr, config.dual_server_lr or config.server_lr)
        self.previous, self.z = self.z, self.z + server_rates * update
        if name == "FESS_GDA":
            pull = self.mean("train 1", t, own.item) * config.prox * (self.previous - self.anchor)
            self.z -= self.PRIMAL * self.rates(t) * server_rates * pull
            self.anchor = self.anchor + config.tracking_rate * (self.z - self.anchor)
        if name == "Catalyst_Scaffold_S":
            self.steps_taken += steps
            if self.steps_taken >= config.stage_steps:
                self.anchor, self.steps_taken = self.z, self.steps_taken % config.stage_steps

    def run(self):
        for t in range(self.config.rounds):
            self.round(t)
            self.ends.append(self.z)
        return self.z
