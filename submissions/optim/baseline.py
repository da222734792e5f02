"""The default hyperparameters that several optimizers share."""


class BASELINE:
    """The values of the self-tuning NAdamW baseline in the MLCommons benchmark."""

    learning_rate = 1.7486387539278373e-3
    weight_decay = 0.08121616522670176
    warmup_factor = 0.02
    beta1 = 0.93266073836
    beta2 = 0.9955159689799007
