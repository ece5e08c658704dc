"""Defaults that the API and the command line share."""

EMULATION_LIMIT_SECONDS = 120.0
BENCH_SECONDS = 3.0
PROFILE_SECONDS = 2.0
TUNING_SECONDS = 180.0
CACHE_LIMIT_GIB = 10
HARDWARE_CHECK_SECONDS = 1800
TOP_LABELS = 5
NEW_TOKENS = 512
BENCH_PROMPT_TOKENS = 256
BENCH_NEW_TOKENS = 64
# Of a decoder's probabilities for the next token.
MAX_DECODER_ERRORS = {"int4": 0.45, "int8": 0.1, "auto": 0.1}
MAX_ERROR = 0.05
# Scores share a large offset, beside which an error that changes the answer looks small.
MAX_ERROR_OF_SCORES = 0.025
