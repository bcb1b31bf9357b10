"""Where the guarantee of a private run of format 3 or earlier did not hold."""

from fal_flower.config.schema import Config


def lapses(config: Config, *, table: bool) -> list[str]:
    """Return the reasons. The run's keys cannot always say whether one applied."""
    if config.privacy == "none" or config.run_format > 3:
        return []
    reasons = []
    if config.protects_examples and config.partition != "natural" and config.clients > 1:
        reasons.append("in a simulation, one example could move many others between its clients")
    if config.train_size and (config.protects_examples or config.partition == "natural"):
        reasons.append("one example could change which others train-size chose")
    if config.protects_examples and (config.validation_share or not config.built_in):
        reasons.append(
            "where it held examples out itself, their scores and hash told of the training examples"
        )
    if config.init not in ("", "pretrained"):
        reasons.append("it did not count what the weights in init owe to the data")
    if not config.protects_examples and table and config.column_ranges == "{}":
        reasons.append("its ranges and categories are the values of single cells")
    return reasons


def lapse_warnings(config: Config, *, table: bool) -> list[str]:
    if not (reasons := lapses(config, table=table)):
        return []
    return [
        f"This run began before version 0.3, and its stated ε does not hold: {'; '.join(reasons)}. "
        f"For a guarantee, train it again"
    ]
