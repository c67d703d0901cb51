"""A search by Optuna that prunes poor runs early: python examples/optuna_search.py

It needs `pip install optuna`. The search sees only validation rows, and the test figure is read once, at the end.
"""

import optuna

from fedminimax import Config, DivergedError, Event, train

BASE = Config(algorithm="CODASCA", validation_share=0.2, rounds=60, quiet=True, charts=False, overwrite=True)


def objective(trial: optuna.Trial) -> float:
    def prune(event: Event) -> None:
        trial.report(event.metrics["val_auc"], event.round)
        if trial.should_prune():
            raise optuna.TrialPruned

    rate, steps = trial.suggest_float("primal_lr", 1e-3, 1, log=True), trial.suggest_int("local_steps", 1, 16)
    config = BASE.replace(primal_lr=rate, dual_lr=rate, local_steps=steps, out=f"runs/search/{trial.number}")
    last = train(config, callbacks=[prune]).metrics[-1]
    trial.set_user_attr("test_auc", last["auc"])
    return last["val_auc"]


def search(trials: int = 20) -> optuna.Study:
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=10)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=trials, catch=[DivergedError])
    return study


if __name__ == "__main__":
    best = search().best_trial
    print(f"{best.params} has a test AUC of {best.user_attrs['test_auc']:.3f}.")
