"""Every key. The defaults are the embedded demo.

A default never changes, and a new key's default is the behaviour from before it existed. Older
run folders, and the hashes in their names, rely on that.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fal_flower.config import attackers as lying
from fal_flower.config import input_kinds, privacy, secure, values
from fal_flower.config.parts import KINDS, Part
from fal_flower.config.scores import VALIDATION_COLUMNS
from fal_flower.config.values import choice, part

Number = Annotated[float, BeforeValidator(values.number)]
Integer = Annotated[int, BeforeValidator(values.integer)]
Auto = Annotated[float | Literal["auto"], BeforeValidator(values.auto_or_number)]
Heading = Annotated[str, BeforeValidator(values.heading)]
Headings = Annotated[str, BeforeValidator(values.headings)]

MODELS = tuple(KINDS["model"].parts)
MAX_CLIENTS = 10_000
_DIGITS_RHO = 0.1
# For each key, the part that says what its `auto` means, and the value if that part does not.
_AUTO = {
    "model": ("smoothing", "small-cnn"),
    "beta": ("objective", 6.0),
    "attack-step-size": ("attack", 0.25),
    "attacker-scale": ("attacker", 1.0),
    "server-lr": ("server-optimizer", 1.0),
}


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _part_key(key: str, default: str, description: str = "{}") -> Any:
    return _key(default, description.format(KINDS[key].choices()))


class Config(BaseModel):
    """What a run computes."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-")
    )

    dataset: Annotated[str, BeforeValidator(values.dataset)] = _key(
        "digits",
        "`digits`, `svhn`, `cifar10`, `cifar100`, `mnist`, `fashion-mnist`, `hf:NAME`, or a path",
    )
    train_size: Integer = _key(0, "A seeded subset of the training set; 0 keeps all", ge=0)
    test_size: Integer = _key(0, "A seeded subset of the test set; 0 keeps all", ge=0)
    image_size: Integer = _key(0, "Resize to a square of this side; 0 keeps all", ge=0, le=4096)
    pixel_max: Number = _key(
        0.0,
        "The value that means white, for images that do not fill their type; 0 is the type's",
        ge=0,
    )
    input_kind: Annotated[str, choice("auto", "image", "signal", "volume", "table")] = _key(
        "auto",
        "`image`, `signal` (channels x length), `volume` (channels x depth x height x width) or "
        "`table`. `auto` tells images from tables",
    )
    value_range: Annotated[str, BeforeValidator(values.value_range)] = _key(
        "", "`LOW,HIGH`: the raw values that become 0 and 1, for signals and volumes"
    )
    folders: Annotated[str, choice("auto", "classes", "sites")] = _key(
        "auto", "What a data folder's subfolders are, where that is unclear: `classes` or `sites`"
    )
    label_column: Heading = _key("label", "The column of a table that holds the classes")
    site_column: Heading = _key(
        "site", "The column, or the array, that says who holds each example"
    )
    drop_columns: Headings = _key("", "Columns that are not features, separated by commas")
    category_columns: Headings = _key("", "Columns of numbers that are codes, not quantities")
    fixed_columns: Headings = _key("", "Columns of numbers that an attacker cannot change")
    column_ranges: Annotated[str, BeforeValidator(values.column_ranges)] = _key(
        "{}",
        "Each column's lowest and highest value, or its categories, as JSON, in place of those in "
        "the data. `privacy=example` needs it for a table",
    )
    validation_share: Number = _key(
        0.0,
        "The share of each client's training data held out to choose the best model",
        ge=0,
        lt=1,
    )
    best_by: Annotated[str, choice(*VALIDATION_COLUMNS)] = _key(
        "validation_robust_accuracy",
        "The validation column of `metrics.csv` that chooses the best model, such as "
        "`validation_robust_auc`",
    )

    clients: Integer = _key(10, "The number of clients, m", ge=1, le=MAX_CLIENTS)
    fraction: Number = _key(1.0, "The share of the clients that trains each round", gt=0, le=1)
    partition: Annotated[str, choice("skew", "iid", "dirichlet", "natural")] = _key(
        "skew", "`skew` (the paper's), `iid`, `dirichlet`, or `natural`: the data's own sites"
    )
    shared_percent: Number = _key(
        5.0, "The paper's a, for `skew`. Larger is less skew, and 100/m is IID", ge=0, le=100
    )
    concentration: Number = _key(0.5, "For `dirichlet`. Larger is less skew", gt=0, le=1e6)

    model: Annotated[str, choice("auto", *MODELS, plugin=True, timm=True)] = _part_key(
        "model",
        "auto",
        "`timm:NAME`, {}. `auto` is `mlp` for a table, `shallow-cnn` for OPSA and `small-cnn` "
        "otherwise",
    )
    width: Number = _key(0.25, "A multiplier on the model's standard widths", gt=0, le=1024)
    normalization: Annotated[
        str, choice("batch", "group", batchnorm="batch", groupnorm="group")
    ] = _key("batch", "`batch` or `group`, in the models that have normalization layers")
    upsample: Integer = _key(
        1, "A `timm:` model enlarges its input this many times, after the attack", ge=1, le=32
    )
    init: Annotated[str, BeforeValidator(values.init)] = _key(
        "", "Begin from a run folder, a `.safetensors` file, or `pretrained` for a `timm:` model"
    )
    freeze: Headings = _key(
        "", "Layers that do not train: `all-but-head`, or names and patterns, separated by commas"
    )

    local_layers: Headings = _key(
        "",
        "Layers that each site trains and keeps for itself: `norms`, `head`, or names and "
        "patterns, separated by commas",
    )

    rho: Auto = _key(
        "auto",
        "The attack's radius on inputs in [0, 1], such as `8/255`. `auto` is 0.1, for digits only",
    )
    norm: Annotated[str, choice("linf", "l2", "l1", inf="linf", **{"l∞": "linf"})] = _key(
        "linf", "`linf`, `l2` or `l1`"
    )
    attack: Annotated[str, part("attack")] = _part_key(
        "attack", "pgd", "The training attack: {}. Evaluation is always by PGD"
    )
    attack_steps: Integer = _key(10, "PGD steps, in training", ge=1, le=10_000)
    attack_step_size: Auto = _key(
        "auto", "As a share of ρ. `auto` is 1/4 for `pgd`, 1 for `n-fgsm`, and otherwise 1.25"
    )
    eval_attack_steps: Integer = _key(10, "PGD steps, in evaluation", ge=1, le=10_000)
    eval_attack_step_size: Number = _key(0.25, "Their size, as a share of ρ", gt=0)
    rho_delay: Integer = _key(0, "Train on clean inputs for this many rounds first", ge=0)
    rho_warmup: Integer = _key(
        0,
        "Then raise the training radius linearly over this many. With `objective=ibp`, 0 is half "
        "the run",
        ge=0,
    )
    noise_sigma: Number = _key(
        0.25, "The standard deviation of `attack=gaussian`, on inputs in [0, 1]", gt=0, le=100
    )

    smoothing: Annotated[str, part("smoothing")] = _part_key("smoothing", "rsa")
    gamma: Number = _key(1.0, "RSA's γ: the L2 radius of the noise on all weights together", ge=0)
    noise_samples: Integer = _key(1, "RSA's Q: draws per step", ge=1, le=1000)
    shared_attack: bool = _key(False, "RSA attacks once a step, not once a draw")
    awp_scale: Number = _key(0.01, "AWP's step, as a share of each weight tensor's norm", ge=0)

    objective: Annotated[str, part("objective")] = _part_key("objective", "ce")
    beta: Auto = _key("auto", "The weight of the KL term. `auto` is 6 for TRADES and 5 for MART")
    ibp_scale: Number = _key(
        1.1, "The radius that `objective=ibp` trains with, as a multiple of ρ", gt=0, le=100
    )
    balanced_softmax: bool = _key(
        False, "Add each client's class prior to the logits of any objective, in training"
    )
    clean_weight: Number = _key(
        0.0, "The share of the training loss that is taken on clean inputs", ge=0, le=1
    )
    correction: Annotated[str, part("correction")] = _part_key(
        "correction", "none", "A method with a state at each client: {}"
    )
    proximal_mu: Number = _key(0.0, "FedProx's μ; 0 is off", ge=0)
    adversarial_penalty: Number = _key(0.0, "The λ of Remark 8's penalty; 0 is off", ge=0)
    augment: Annotated[str, choice("none", "crop", "flip", "crop-flip")] = _key(
        "none", "`none`, `crop`, `flip` or `crop-flip`, in training only"
    )

    strategy: Annotated[str, part("strategy")] = _part_key("strategy", "sfal")
    alpha: Auto = _key(1 / 6, "SFAL's slack α, below 1, or `auto` for Eq. 9")
    favoured_share: Number = _key(0.2, "SFAL's m̂, as a share of the participants", gt=0, le=0.5)
    aggregator: Annotated[str, part("aggregator")] = _part_key("aggregator", "mean")
    mixing: Annotated[str, part("mixing")] = _part_key("mixing", "none", "Before it: {}")
    trim_share: Number = _key(
        0.2,
        "The share of clients that `trimmed-mean`, `krum` and `mixing` take to be lying",
        ge=0,
        lt=0.5,
    )
    clip_norm: Number = _key(0.0, "Scale each update to at most this L2 norm; 0 is off", ge=0)
    server_optimizer: Annotated[str, part("server-optimizer")] = _part_key(
        "server-optimizer", "none", "What the server does with the round's change: {}"
    )
    server_lr: Auto = _key("auto", "Its rate. `auto` is 1 for `momentum` and 0.01 for `adam`")
    server_momentum: Number = _key(0.9, "Its momentum, which is β₁ for `adam`", ge=0, lt=1)
    ema_decay: Number = _key(
        0.0,
        "Keep a moving average of the global model, with this decay a round; 0 is off",
        ge=0,
        lt=1,
    )
    secure_aggregation: bool = _key(
        False, "Mask the sites' updates, so that the server learns only their weighted sum"
    )

    attackers: Integer = _key(0, "Simulations: how many of the last clients lie", ge=0)
    attacker: Annotated[str, part("attacker")] = _part_key("attacker", "none", "Their lie: {}")
    attacker_scale: Auto = _key(
        "auto",
        "Its strength. `auto` is 2 for `ipm`, 1.5 for `alie`, and 1 for `label-flip` and "
        "`backdoor`, whose updates it multiplies",
    )
    false_loss: bool = _key(False, "The liars also report a loss of zero")
    backdoor_class: Annotated[str, BeforeValidator(values.optional_heading)] = _key(
        "", "The label that the trigger gives; by default the first"
    )
    backdoor_share: Number = _key(
        0.5, "The share of a liar's examples that carry the trigger", ge=0, le=1
    )

    privacy: Annotated[str, choice("none", "example", "site")] = _key(
        "none",
        "Differential privacy: `none`, for each `example` (DP-SGD inside each site), or for each "
        "`site` (DP-FedAvg at the server)",
    )
    dp_epsilon: Number = _key(
        0.0, "The privacy budget ε of the whole run, which sets the noise", ge=0
    )
    dp_noise: Number = _key(0.0, "Or the noise, as a multiple of `dp-clip`, which sets ε", ge=0)
    dp_delta: Number = _key(1e-5, "The guarantee's δ", ge=1e-12, lt=1)
    dp_clip: Number = _key(
        1.0,
        "The L2 norm to which each example's gradient, or each site's update, is clipped",
        ge=1e-4,
    )
    dp_seed: Annotated[str, BeforeValidator(values.optional_integer)] = _key(
        "", "A whole number that makes the noise repeatable, and so voids the guarantee"
    )

    rounds: Integer = _key(30, "Rounds of training", ge=1, le=1_000_000)
    local_epochs: Integer = _key(3, "Local epochs a round, K", ge=1, le=100_000)
    local_steps: Integer = _key(
        0, "Steps a round, in place of `local-epochs`; 0 is off", ge=0, le=100_000_000
    )
    batch_size: Integer = _key(32, "Examples a step", ge=1, le=1_000_000)
    optimizer: Annotated[str, part("optimizer")] = _part_key(
        "optimizer", "sgd", "The clients' optimiser: {}"
    )
    keep_moments: bool = _key(
        False, "Each client keeps its optimiser's moments between rounds, and does not begin afresh"
    )
    lr: Number = _key(0.03, "Its learning rate", gt=0, le=1e30)
    lr_schedule: Annotated[str, choice("constant", "inverse", "cosine", "step", "linear")] = _key(
        "constant",
        "`constant`, `inverse` (1/(t+1)), `cosine`, `step` (÷10 at half and at three quarters), "
        "or `linear` (down to zero)",
    )
    lr_warmup: Number = _key(0.0, "The share of the run spent rising from zero to `lr`", ge=0, lt=1)
    momentum: Number = _key(0.9, "SGD's momentum", ge=0, lt=1)
    weight_decay: Number = _key(1e-4, "The L2 penalty of `sgd` and `adam`", ge=0, le=1e30)
    site_keys: Annotated[str, BeforeValidator(values.site_keys)] = _key(
        "{}",
        "Training keys of single sites, as JSON by name or number, such as "
        '`{"rural": {"attack": "none"}}`',
    )

    eval_every: Integer = _key(2, "Rounds between evaluations; the last is always evaluated", ge=1)
    eval_fraction: Number = _key(
        1.0, "The share of the clients that is evaluated; the same ones each time", gt=0, le=1
    )
    eval_train_size: Integer = _key(
        0, "Score a seeded sample of this many of each client's training examples; 0 is all", ge=0
    )
    seed: Integer = _key(0, "The root of every random stream", ge=0, lt=2**32)
    threads: Integer = _key(1, "CPU threads per client", ge=1, le=1024)
    device: Annotated[str, choice("auto", "cpu", "cuda", gpu="cuda")] = _key(
        "auto", "`cpu` or `cuda`. `auto` takes a GPU where there is one"
    )
    precision: Annotated[str, choice("fp32", "bf16", float32="fp32", bfloat16="bf16")] = _key(
        "fp32", "`fp32`, or `bf16` for training; weights and evaluation stay in float32"
    )
    plugin_options: Annotated[str, BeforeValidator(values.plugin_options)] = _key(
        "{}", "Arguments for plug-ins, as JSON with an object per key"
    )

    round_timeout: Number = _key(3600.0, "Deployments: seconds a site has to reply", gt=0, le=1e8)
    wait_timeout: Number = _key(600.0, "Deployments: seconds to wait for sites to connect", gt=0)
    quorum: Number = _key(
        0.5, "Deployments: the share of the sites asked that must reply", gt=0, le=1
    )

    tensorboard: bool = _key(False, "Also log to `tensorboard/` in the run folder")
    out: Annotated[str, BeforeValidator(values.text)] = _key(
        "", "The run folder; by default `runs/DATASET-HASH`"
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.rho == "auto":
            if (self.dataset, self.norm) != ("digits", "linf"):
                raise ValueError(
                    "rho is not set, and the demo's radius suits only the digits under linf; "
                    "give one, such as rho=8/255 for images, or rho=0.05 for a twentieth of the "
                    "range of each column of a table"
                )
        elif self.norm == "linf" and self.rho >= 1:
            if ends := input_kinds.stated_range(self):
                raise ValueError(
                    f"rho={self.rho:g} is a share of value-range, and must be below 1; did you "
                    f"mean {self.rho:g}/{ends[1] - ends[0]:g}?"
                )
            raise ValueError(
                f"rho={self.rho:g} is beyond the pixel range [0, 1]; did you mean {self.rho:g}/255?"
            )
        if self.alpha != "auto" and self.alpha >= 1:
            raise ValueError(
                f"alpha={self.alpha:g} must be below 1, or auto. It is SFAL's slack; the "
                f"Dirichlet parameter is called concentration"
            )
        if self.partition == "skew" and self.shared_percent * self.clients > 100 + 1e-9:
            raise ValueError(
                f"shared-percent={self.shared_percent:g} is above 100/clients = "
                f"{100 / self.clients:.4g}, which is already IID; lower it, or use partition=iid"
            )
        return self

    @model_validator(mode="after")
    def _parts_combine(self) -> Self:
        for key, instead in (("attack", "fast"), ("objective", "ce")):
            if (norm := self.part(key).only_norm) not in ("", self.norm):
                raise ValueError(
                    f"{key}={self.value(key)} is defined for norm={norm} alone; for {self.norm}, "
                    f"use {key}={instead}"
                )
        if (idle := self.without_attack) and self.part("strategy").needs == ("drift",):
            raise ValueError(
                f"strategy={self.strategy} weighs clients by the effect of their attack, and "
                f"{idle}={self.value(idle)} has none; choose another strategy"
            )
        if self.trains_bounds and self.precision != "fp32":
            raise ValueError(f"bfloat16 is too coarse for objective={self.objective}; use fp32")
        if self.local_layers and self.ema_decay:
            raise ValueError(
                "ema-decay averages the model at the server, which never sees the local-layers; "
                "set one or the other"
            )
        if self.init == "pretrained" and not self.model.startswith(values.TIMM):
            raise ValueError(
                "init=pretrained needs a model that has published weights, such as "
                "model=timm:resnet18.a1_in1k"
            )
        if self.attack_step_size == 0 or self.server_lr == 0:
            key = "attack-step-size" if self.attack_step_size == 0 else "server-lr"
            raise ValueError(f"{key}=0 must be above 0, or auto")
        return self

    @model_validator(mode="after")
    def _suits_the_input(self) -> Self:
        if conflicts := list(input_kinds.conflicts(self)):
            raise ValueError("\n".join(conflicts))
        return self

    @model_validator(mode="after")
    def _stays_secure(self) -> Self:
        if self.secure_aggregation and (conflict := secure.conflict(self)):
            raise ValueError(f"with secure-aggregation=true, {conflict}")
        return self

    @model_validator(mode="after")
    def _stays_private(self) -> Self:
        if conflicts := list(privacy.conflicts(self)):
            raise ValueError("\n".join(conflicts))
        return self

    @model_validator(mode="after")
    def _lies_are_possible(self) -> Self:
        if conflicts := list(lying.conflicts(self, sites_known=self.partition != "natural")):
            raise ValueError("\n".join(conflicts))
        return self

    @property
    def trains_bounds(self) -> bool:
        return self.part("objective").needs_bounds

    @property
    def without_attack(self) -> str:
        """The key, if any, by which training makes no attack."""
        return "objective" if self.trains_bounds else "attack" * (not self.part("attack").perturbs)

    @property
    def warmup_rounds(self) -> int:
        """Interval bounds teach nothing if they begin at the full radius."""
        return self.rho_warmup or self.trains_bounds * (self.rounds // 2)

    @property
    def reads_counts(self) -> bool:
        """Whether training uses the client's class counts."""
        return self.balanced_softmax or self.part("objective").reads_counts

    @property
    def liars(self) -> range:
        return range(self.clients - self.attackers, self.clients)

    @property
    def forges(self) -> bool:
        """Whether the liars send an update other than the one that they trained."""
        part = self.part("attacker")
        scaled = "attacker-scale" in part.keys and self.value("attacker-scale") != 1
        return bool(self.attackers) and (part.needs_single_updates or scaled)

    @property
    def plants_backdoor(self) -> bool:
        return bool(self.attackers) and "backdoor-class" in self.part("attacker").keys

    @property
    def defends(self) -> bool:
        """Whether the server guards against liars. Under secure aggregation it cannot."""
        chosen = self.part("aggregator").robust or self.mixing != "none" or self.clip_norm
        return bool(chosen) and not self.secure_aggregation

    @property
    def private(self) -> bool:
        """Whether each site guards its examples, and so sends nothing exact about them."""
        return self.privacy == "example"

    @property
    def radius(self) -> float:
        return _DIGITS_RHO if self.rho == "auto" else self.rho

    @property
    def network(self) -> str:
        return str(self.value("model"))

    def network_for(self, shape: tuple[int, ...]) -> str:
        return "mlp" if self.model == "auto" and len(shape) == 1 else self.network

    def listed(self, key: str) -> list[str]:
        """Return the names in a key that lists columns or layers."""
        return [name for name in getattr(self, key.replace("-", "_")).split(",") if name]

    def value(self, key: str) -> Any:
        """Return a key's value, with `auto` resolved where a part says what it means."""
        value = getattr(self, key.replace("-", "_"))
        if value != "auto" or key not in _AUTO:
            return value
        chooser, otherwise = _AUTO[key]
        return self.part(chooser).auto.get(key, otherwise)

    def part(self, key: str) -> Part:
        """Return the registry's entry for the part that `key` chooses."""
        return KINDS[key].part(self.value(key))

    @property
    def weighs(self) -> bool:
        """Whether the aggregator uses the strategy's weights."""
        return self.part("aggregator").uses_weights

    @property
    def depends_on_rounds(self) -> str:
        """The setting, if any, that makes each round depend on how many there are."""
        if self.lr_schedule in ("cosine", "step", "linear"):
            return f"lr-schedule={self.lr_schedule}"
        if self.dp_epsilon:
            return f"the noise for dp-epsilon={self.dp_epsilon:g}"
        if self.trains_bounds and not self.rho_warmup:
            return f"the rising radius of objective={self.objective}"
        if self.lr_warmup:
            return f"lr-warmup={self.lr_warmup:g}"
        return next(filter(None, (own.depends_on_rounds for own in self.site_configs())), "")

    @property
    def plugin_sections(self) -> dict[str, dict[str, Any]]:
        sections: dict[str, dict[str, Any]] = json.loads(self.plugin_options)
        return sections

    @property
    def site_sections(self) -> dict[str, dict[str, Any]]:
        sections: dict[str, dict[str, Any]] = json.loads(self.site_keys)
        return sections

    def for_site(self, entry: str) -> Self:
        """Return the keys that a site trains with, given its entry in `site-keys`, if any."""
        if not entry:
            return self
        own = {key.replace("-", "_"): value for key, value in self.site_sections[entry].items()}
        return self.model_copy(update=own | {"site_keys": "{}"})

    def site_configs(self) -> list[Self]:
        return [self.for_site(entry) for entry in self.site_sections]

    def flat(self) -> dict[str, Any]:
        """Return every key, with `auto` kept as `auto`."""
        return self.model_dump(by_alias=True)

    def resolved(self) -> dict[str, Any]:
        """Return what `auto` becomes, for the keys where the config alone decides that."""
        return {"rho": self.radius} | {key: self.value(key) for key in _AUTO}

    def evaluates(self, round_number: int) -> bool:
        return round_number % self.eval_every == 0 or round_number == self.rounds


KEYS = tuple(Config().flat())
