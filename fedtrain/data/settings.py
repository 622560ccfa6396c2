"""The flags that say what the data is, how it is split and how it becomes numbers."""

import dataclasses

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting

_FREE = OnChange.FREE
_NEW_RUN = OnChange.NEEDS_NEW_RUN


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """Data. It is recognised by its content, so its path may change when a run is resumed."""

    data: str = setting(
        "digits",
        "A file or folder, whose format is detected, or one of digits, mnist, fashion_mnist, "
        "emnist, emnist_digits, shakespeare, cifar100 and stackoverflow.",
        on_change=_FREE,
    )
    test_data: str | None = setting(
        None,
        "Test data. By default the test part of --data, or its sibling with `test` for `train` "
        "in the name.",
        on_change=_FREE,
    )
    # This may change freely, because text that is read otherwise changes the data's fingerprint.
    encoding: str | None = setting(
        None, "A text file's encoding, where the guess is wrong.", on_change=_FREE, added_later=True
    )
    sheet: str | None = setting(
        None,
        "The sheet to read, in a workbook that has several.",
        on_change=_FREE,
        added_later=True,
    )
    header: bool = setting(
        True,
        "Whether a table has a header. With --noheader, its columns are 1, 2 and so on.",
        on_change=_NEW_RUN,
        added_later=True,
    )
    column_names: tuple[str, ...] = setting(
        (), "Names the columns of a table that has no header.", on_change=_NEW_RUN, added_later=True
    )

    partition: str | None = setting(
        None,
        "How examples are dealt to clients. By default natural where the data names its clients, "
        "otherwise iid.",
        choices=("natural", "iid", "shards", "dirichlet"),
        on_change=_NEW_RUN,
    )
    num_clients: int | None = setting(
        None,
        "Clients to deal the examples to. By default 100, or 10 with under 10,000 examples.",
        minimum=1,
        on_change=_NEW_RUN,
    )
    shards_per_client: int = setting(
        2, "With --partition=shards, the shards of each client.", minimum=1, on_change=_NEW_RUN
    )
    dirichlet_alpha: float = setting(
        0.5,
        "With --partition=dirichlet, the concentration: the smaller, the more clients differ.",
        on_change=_NEW_RUN,
    )

    test_fraction: float | None = setting(
        None,
        "The share held out for testing. By default 0.2 where there is no test data. "
        "0 means no testing at all.",
        on_change=_NEW_RUN,
    )
    validation_fraction: float = setting(
        0.0, "The share held out for validation.", on_change=_NEW_RUN
    )
    holdout: str = setting(
        "examples",
        "What is held out: examples of each client, stratified by label; each client's last "
        "examples, in the file's order; or whole clients.",
        choices=("examples", "last_examples", "clients"),
        on_change=_NEW_RUN,
    )
    split_seed: int = setting(
        0,
        "Seeds the partition and the holdout, so that runs with different --seed share them. "
        "-1 follows --seed.",
        minimum=-1,
        on_change=_NEW_RUN,
    )

    client_column: str | None = setting(
        None,
        "The column that names each row's client. By default `client` or `client_id`.",
        on_change=_NEW_RUN,
    )
    label_column: str | None = setting(
        None,
        "The column to predict, or several as `a,b`. By default `label`, `labels`, `target` or "
        "`y`.",
        on_change=_NEW_RUN,
    )
    weight_column: str | None = setting(
        None,
        "The column that says how much each example counts. By default an array `sample_weight`.",
        on_change=_NEW_RUN,
        added_later=True,
    )
    class_weight: str | None = setting(
        None,
        "How much each class counts in training: `balanced`, or as in `yes=9,no=1`.",
        on_change=_NEW_RUN,
        added_later=True,
    )
    text_column: str | None = setting(
        None, "A table's column of running text, used as the only input.", on_change=_NEW_RUN
    )
    drop_columns: tuple[str, ...] = setting(
        (),
        "Columns that are not inputs, such as identifiers. `predict` passes them through.",
        on_change=_NEW_RUN,
    )
    categorical_columns: tuple[str, ...] = setting(
        (), "Columns that hold categories, whatever they look like.", on_change=_NEW_RUN
    )
    embedding_columns: tuple[str, ...] = setting(
        (),
        "Columns of ids, which become whole numbers from 0, for a model with Embedding layers.",
        on_change=_NEW_RUN,
        added_later=True,
    )
    missing_values: tuple[str, ...] = setting(
        (),
        "Codes for a missing value, besides blanks, NA and the like: `-9` in every column, or "
        "`cholesterol=0` in one.",
        on_change=_NEW_RUN,
    )
    decimal_mark: str | None = setting(
        None,
        "Settles numbers like 1,234 in a table that does not show which mark it uses.",
        choices=("point", "comma"),
        on_change=_NEW_RUN,
    )

    label_type: str | None = setting(
        None,
        "What the label is. By default judged from its values.",
        choices=("classification", "regression", "multilabel"),
        on_change=_NEW_RUN,
    )
    positive_labels: tuple[str, ...] = setting(
        (), "Turns the label into yes or no: yes for these values.", on_change=_NEW_RUN
    )
    positive_above: float | None = setting(
        None, "Turns the label into yes or no: yes above this number.", on_change=_NEW_RUN
    )
    num_classes: int | None = setting(
        None,
        "The number of classes, for labels that count from 0. By default the largest label "
        "seen, plus one.",
        minimum=2,
        on_change=_NEW_RUN,
    )
    standardize_label: bool = setting(
        True,
        "Scales a table's regression label to mean 0 and deviation 1. Metrics are then in "
        "deviations; predictions are always in the label's own units.",
        on_change=_NEW_RUN,
    )

    preprocessing: str | None = setting(
        None,
        "How examples become inputs and targets. By default chosen from the data and --model.",
        choices=(
            "plain",
            "raw",
            "reconstruction",
            "crop",
            "characters",
            "words",
            "bag_of_words",
            "tokens",
        ),
        on_change=_NEW_RUN,
    )
    image_size: int | None = setting(
        None, "Resizes image files to a square of this side.", minimum=1, on_change=_NEW_RUN
    )
    crop_size: int = setting(
        24, "With --preprocessing=crop, the side of the crop.", minimum=1, on_change=_NEW_RUN
    )
    distort_train_images: bool = setting(
        True,
        "With --preprocessing=crop, training crops and mirrors at random. Otherwise it takes the "
        "centre, as evaluation does.",
    )
    sequence_length: int | None = setting(
        None,
        "Tokens in a row of text. By default 80 characters or 20 words; with "
        "--preprocessing=tokens, those of the longest training text, up to 256.",
        minimum=1,
        on_change=_NEW_RUN,
    )
    vocabulary_size: int = setting(
        10_000, "The commonest words that are kept.", minimum=1, on_change=_NEW_RUN
    )
    count_unknown_words: bool = setting(
        False,
        "With --preprocessing=bag_of_words, divides the counts by all of a text's words, and not "
        "only by those in the vocabulary.",
        on_change=_NEW_RUN,
        added_later=True,
    )
    num_tags: int = setting(500, "The commonest tags that are kept.", minimum=1, on_change=_NEW_RUN)

    data_cache_dir: str | None = setting(
        None,
        "Where downloads and unpacked archives are kept. By default $FEDTRAIN_CACHE_DIR, or "
        "the folder fedtrain in $XDG_CACHE_HOME or ~/.cache.",
        on_change=_FREE,
    )
    data_mirror: str | None = setting(
        None, "A URL that serves the named sets' files, under their usual names.", on_change=_FREE
    )

    def __post_init__(self) -> None:
        if not self.data.strip():
            raise UsageError("--data is empty. Give a file, a folder or a name such as digits.")
        if self.encoding is not None:
            _check_encoding(self.encoding)
        for flag in ("test_fraction", "validation_fraction"):
            value = getattr(self, flag)
            if value is not None and not 0 <= value < 1:
                raise UsageError(
                    f"--{flag}={value:g} is not a share. Give a number from 0 to below 1, "
                    "such as 0.2 for 20%."
                )
        if (self.test_fraction or 0) + self.validation_fraction >= 1:
            raise UsageError(
                "--test_fraction and --validation_fraction leave nothing to train on. "
                "Make their sum less than 1."
            )
        if self.test_data and self.test_fraction is not None:
            raise UsageError("--test_data and --test_fraction both choose the test set. Give one.")
        if not 0 < self.dirichlet_alpha < float("inf"):
            raise UsageError(f"--dirichlet_alpha={self.dirichlet_alpha:g} must be above 0.")
        if self.positive_labels and self.positive_above is not None:
            raise UsageError("--positive_labels and --positive_above both define yes. Give one.")
        if self.asks_yes_or_no and self.label_type not in (None, "classification"):
            raise UsageError(
                f"A label turned into yes or no cannot have --label_type={self.label_type}. "
                "Leave that flag out."
            )

    @property
    def asks_yes_or_no(self) -> bool:
        """Whether a flag turns the label into yes or no."""
        return bool(self.positive_labels) or self.positive_above is not None


def _check_encoding(name: str) -> None:
    try:
        "".encode(name)  # Unlike `codecs.lookup`, this also refuses codecs such as base64.
    except (LookupError, ValueError) as error:
        raise UsageError(
            f"--encoding={name} is not a text encoding that Python knows. Give a name such as "
            "utf-8, utf-16, cp1252 (Western Europe), cp1250 (Central Europe), cp1251 (Cyrillic) "
            "or cp932 (Japanese)."
        ) from error
