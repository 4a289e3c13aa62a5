"""The largest requests that are accepted, each far above real use. docs/limits.md lists them."""

MOST_IMAGES_A_COMMAND = 10_000_000
MOST_COMPLETIONS = 1_000_000
MOST_EVALUATIONS = 2**24 - 1  # a schedule's rows hold the step's number as a float32
MOST_LEVELS = 100_000
MOST_CONFIG_BYTES = 256 * 1024
MOST_CONFIG_DEPTH = 32
MOST_CONFIG_VALUES = 100_000  # counting each YAML alias as all that it stands for
MOST_PICKLED_CLASSES = 200
