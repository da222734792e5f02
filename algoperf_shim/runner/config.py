"""The options of a run. Those that the official runner has keep its names."""

from ml_collections import ConfigDict


def run_config(**options: object) -> ConfigDict:
    """The defaults with `options` laid over them. `None` means decided later, or not used."""
    config = ConfigDict(
        {
            "workload": "digits",
            "submission_path": "submissions/nadamw.py",
            "framework": "jax",
            "tuning_ruleset": None,
            "tuning_search_space": None,
            "num_tuning_trials": None,
            "hparam_start_index": None,
            "hparam_end_index": None,
            "hparams": {},
            "experiment_dir": "experiments",
            "experiment_name": None,
            "data_dir": None,
            "max_global_steps": None,
            "batch_size": None,
            "step_hint": None,
            "eval_period_steps": None,
            "eval_period_sec": None,
            "loader_sec": None,
            "rng_seed": None,
            "resume_last_run": False,
            "overwrite": False,
            "save_checkpoints": True,
            "use_wandb": False,
        },
        convert_dict=False,
    ).lock()
    config.update({name: value for name, value in options.items() if value is not None})
    return config
