"""The columns of `results.csv` that reports speak of."""

from fal_flower.runs.tables import ATTACKER_WEIGHT, BACKDOOR

TRAIN, TEST, GAP = "train_robust_accuracy", "test_robust_accuracy", "robust_gap"
CLEAN, AUDITED, COMPUTE = "test_clean_accuracy", "audited_robust_accuracy", "teraflops"
AUDITED_CLEAN = "audited_clean_accuracy"  # an audit pools the examples, and the others do not
CERTIFIED, CERTIFIED_VOTE = "certified_accuracy", "certified_vote_accuracy"
OF_AUDIT, OF_CERTIFICATE = (AUDITED, AUDITED_CLEAN), (CERTIFIED, CERTIFIED_VOTE)
OF_LAST_ROUND = (*OF_AUDIT, *OF_CERTIFICATE)

HEADINGS = {
    "train_clean_accuracy": "Clean train",
    TRAIN: "Robust train",
    CLEAN: "Clean test",
    TEST: "Robust test",
    AUDITED_CLEAN: "Audited clean",
    CERTIFIED: "Certified test",
    AUDITED: "Audited test",
    GAP: "Gap",
    "validation_clean_accuracy": "Clean validation",
    "validation_robust_accuracy": "Robust validation",
    CERTIFIED_VOTE: "Certified vote",
    BACKDOOR: "Backdoor success",
    ATTACKER_WEIGHT: "Liars' weight",
}


def is_share(column: str) -> bool:
    """Whether it is shown in percent."""
    return column in (GAP, BACKDOOR, ATTACKER_WEIGHT) or column.endswith("_accuracy")
